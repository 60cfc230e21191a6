"""Stand-ins for the vendors' base images, since a test can reach no registry.

Each follows its vendor's Dockerfile in its Python, where that lies, the installer,
the variables that steer it, and the entry point. All are Debian with GCC.
"""

import json
import os
import shutil
import zipfile
from functools import cached_property
from importlib.metadata import version

from tests.support.installs import UV, from_conda_forge, run

_UV_ENV = {"UV_INDEX_STRATEGY": "unsafe-best-match", "UV_LINK_MODE": "copy"}
_SITE = "lib/python3.14/site-packages"
_CANN_PYTHON = "/usr/local/python3.12.13"
_CANN = "/usr/local/Ascend/ascend-toolkit"
_CANN_PACKAGES = "attrs cython numpy decorator sympy cffi pyyaml psutil protobuf==3.20"
_TORCH_NEEDS = (
    "filelock",
    "typing-extensions",
    "sympy",
    "networkx",
    "jinja2",
    "fsspec",
)
# How this machine reaches its package index.
_PASSED_ON = ("SSL_CERT_FILE", "PIP_CERT", "PIP_INDEX_URL", "UV_DEFAULT_INDEX")


class Buildah:
    """With a store of its own in `home`, which every container also sees."""

    def __init__(self, home):
        self.home = home
        store = home.with_name(f"{home.name}-store")
        self.command = ["buildah", "--root", store / "root", "--runroot", store / "run"]
        self.isolation = ["--isolation", "chroot", "--volume", f"{home}:{home}"]

    def __call__(self, *arguments):
        return run(*self.command, *arguments, cwd=self.home).strip()

    def run(self, container, *command):
        return self("run", *self.isolation, container, "--", *command)

    def config_of(self, image):
        return json.loads(self("inspect", "--type=image", image))["Docker"]["config"]


class Bases:
    def __init__(self, buildah):
        self._buildah, self._home = buildah, buildah.home

    def cuda(self):
        """The system's Python, with uv from pip."""
        container = self._with_system_python()
        self._buildah.run(container, "touch", "/etc/uv-overrides.txt")
        env = {"UV_COMPILE_BYTECODE": "1", "UV_OVERRIDE": "/etc/uv-overrides.txt"}
        return self._commit(container, "/vllm-workspace", ["vllm", "serve"], env)

    def rocm(self):
        """The system's Python, with pip alone."""
        container = self._with_system_python()
        self._buildah.run(container, "rm", "/usr/local/bin/uv")
        return self._commit(container, "/app", ["vllm", "serve"], {})

    def cpu(self):
        """A virtual environment that uv has made."""
        container, uv = self._buildah("from", self._debian), "/root/.local/bin/uv"
        self._buildah("copy", container, self._python, "/opt/uv/python/3.14")
        self._buildah("copy", container, UV, uv)
        python = "/opt/uv/python/3.14/bin/python3"
        self._buildah.run(container, uv, "venv", "--python", python, "/opt/venv")
        self._add_vllm(container, "/opt/venv")
        env = {"VIRTUAL_ENV": "/opt/venv", "UV_COMPILE_BYTECODE": "1"}
        env["PATH"] = "/opt/venv/bin:/root/.local/bin:/usr/local/bin:/usr/bin:/bin"
        return self._commit(container, "/vllm-workspace", ["vllm", "serve"], env)

    def ascend(self):
        """A Python of its own with pip, and no torch. CANN is only its script."""
        container = self._buildah("from", self._debian)
        python = from_conda_forge(self._home / "python3.12", "python=3.12", "pip")
        self._buildah("copy", container, python, _CANN_PYTHON)
        pip = (f"{_CANN_PYTHON}/bin/python3", "-m", "pip", "install", "--no-cache-dir")
        self._buildah.run(container, *pip, *_CANN_PACKAGES.split())
        (script := self._home / "set_env.sh").write_text(
            f"export ASCEND_HOME_PATH={_CANN}/latest\n"
        )
        self._buildah("copy", container, script, f"{_CANN}/set_env.sh")
        entry = ["/bin/bash", "-c", f'source {_CANN}/set_env.sh && exec "$@"', "--"]
        env = {"PATH": f"{_CANN_PYTHON}/bin:/usr/local/bin:/usr/bin:/bin"}
        return self._commit(container, "/", entry, env)

    def torch_cpu_index(self):
        """PyTorch's index, with wheels that lead to PyPI's builds of those releases."""
        wanted = {"torch": "2.12.0", "torchvision": "0.27.0"}
        site = self._home / "torch"
        install = (UV, "pip", "install", "--python-version=3.12", "--target", site)
        run(*install, *map("==".join, wanted.items()), cwd=self._home)
        (linked := self._home / "torch-packages").mkdir()
        for name in ("torch", "torchgen", "functorch", "torchvision", "nvidia"):
            (linked / name).symlink_to(site / name)
        for name, release in wanted.items():
            (folder := self._home / "index" / name).mkdir(parents=True)
            wheel = _write_wheel(folder, name, f"{release}+cpu", linked)
            (folder / "index.html").write_text(f'<a href="{wheel}">{wheel}</a>')
        return (self._home / "index").as_uri()

    @cached_property
    def _debian(self):
        root = self._home / "debian"
        compilers = "--include=gcc,g++,libc6-dev"
        run("debootstrap", "--variant=minbase", compilers, "bookworm", root, cwd="/")
        shutil.rmtree(root / "var/cache/apt")
        shutil.copytree("/etc/ssl/certs", root / "etc/ssl/certs")
        container = self._buildah("from", "scratch")
        self._buildah("copy", container, root, "/")
        env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        return self._commit(container, "/", [], env)

    @cached_property
    def _python(self):
        return from_conda_forge(self._home / "python3.14", "python=3.14", "pip")

    @cached_property
    def _vllm(self):
        """PyPI's build. Its 9 GB stay outside the images, which link to them."""
        home, python = self._home / "vllm", self._python / "bin/python"
        run(UV, "venv", "--python", python, home, cwd=self._home)
        wanted = f"vllm=={version('vllm')}"
        run(UV, "pip", "install", "--python", home / "bin/python", wanted, cwd=home)
        return home

    def _with_system_python(self):
        container = self._buildah("from", self._debian)
        self._buildah("copy", container, self._python, "/usr/local")
        self._buildah("copy", container, UV, "/usr/local/bin/uv")
        self._buildah.run(container, "ln", "-s", "/usr/local/bin/python3", "/usr/bin")
        self._add_vllm(container, "/usr/local")
        return container

    def _add_vllm(self, container, prefix):
        root = self._home / self._buildah("mount", container) / prefix[1:]
        for package in (self._vllm / _SITE).iterdir():
            if (target := root / _SITE / package.name).exists():
                continue
            if package.suffix == ".dist-info":
                shutil.copytree(package, target)
            else:
                target.symlink_to(package)
        _, *program = (self._vllm / "bin/vllm").read_text().splitlines(keepends=True)
        (root / "bin/vllm").write_text("".join([f"#!{prefix}/bin/python3\n", *program]))
        (root / "bin/vllm").chmod(0o755)

    def _commit(self, container, folder, entry_point, env):
        settings = [f"--env={name}={value}" for name, value in (_UV_ENV | env).items()]
        settings += [
            f"--workingdir={folder}",
            f"--entrypoint={json.dumps(entry_point)}",
        ]
        self._buildah("config", *settings, container)
        return self._buildah("commit", "--quiet", "--rm", "--format=docker", container)


def _write_wheel(folder, name, release, site):
    needs = _TORCH_NEEDS if name == "torch" else ("numpy", "pillow")
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n"
    metadata += "".join(f"Requires-Dist: {need}\n" for need in needs)
    file, info = f"{name}-{release}-py3-none-any.whl", f"{name}-{release}.dist-info"
    with zipfile.ZipFile(folder / file, "w") as wheel:
        wheel.writestr(f"{name}.pth", f"{site}\n")
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return file

"""Each Dockerfile, built with buildah on a stand-in for its vendor's base."""

import os
import re
import shlex
import shutil
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.images.bases import Bases, Buildah
from tests.reports.test_readme import PAGE, SERVE, WRITE
from tests.support.commands import run
from tests.support.models import DISTILGPT2
from tests.support.oracle import assert_greedy
from tests.support.server import REPOSITORY, Server

pytestmark = [
    pytest.mark.full,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(
        os.geteuid() != 0 or not all(map(shutil.which, ("buildah", "debootstrap"))),
        reason="needs root, buildah and debootstrap",
    ),
]
VERSIONS = """
from importlib.metadata import distributions
print(*(f"{found.name}=={found.version}" for found in distributions()))
"""


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    buildah = Buildah(tmp_path_factory.mktemp("images"))
    yield buildah
    buildah("rm", "--all")
    buildah("rmi", "--all", "--force")
    shutil.rmtree(buildah.home)


@pytest.fixture(scope="module")
def bases(buildah):
    return Bases(buildah)


def build(buildah, hardware, base, **arguments):
    """From what .dockerignore lets through, which older buildahs do not apply."""
    (context := buildah.home / f"context-{hardware}").mkdir()
    for pattern in re.findall(
        "^!(.*)", (REPOSITORY / ".dockerignore").read_text(), re.M
    ):
        for path in REPOSITORY.glob(pattern):
            (shutil.copytree if path.is_dir() else shutil.copy)(
                path, context / path.name
            )
    flags = [f"--build-arg={k}={v}" for k, v in ({"BASE": base} | arguments).items()]
    flags += ["--pull-never", "--format=docker", f"--tag={hardware}"]
    file = context / f"docker/{hardware}.Dockerfile"
    buildah("bud", *buildah.isolation, *flags, "--file", file, context)
    config = buildah.config_of(hardware)
    assert config["Entrypoint"][-2:] == ["vllm", "serve"]
    assert config["Healthcheck"]["Test"] == ["CMD", "health-check"]
    return buildah("from", hardware)


def packages_of(buildah, container):
    return set(buildah.run(container, "python3", "-c", VERSIONS).split())


@pytest.mark.parametrize("hardware", ["cuda", "rocm"])
def test_a_cards_image_changes_no_package_of_its_base(buildah, bases, hardware):
    base = getattr(bases, hardware)()
    container = build(buildah, hardware, base)
    assert packages_of(buildah, buildah("from", base)) < packages_of(buildah, container)
    assert "TRITON_PAGED" in buildah.run(container, "vllm-platform", "info")


def test_ascends_image_has_the_cpu_torch_and_a_vllm_for_no_device(buildah, bases):
    index = bases.torch_cpu_index()
    container = build(buildah, "ascend", bases.ascend(), TORCH_CPU_INDEX=index)
    packages = {name.replace("_", "-") for name in packages_of(buildah, container)}
    assert {"torch==2.12.0+cpu", "torch-npu==2.12.0", "vllm==0.35.0"} < packages
    assert not [name for name in packages if name.startswith("triton=")]
    wrapper, *_ = buildah.config_of("ascend")["Entrypoint"]
    assert "ascend-toolkit" in buildah.run(container, wrapper, "env")
    # The real torch-npu is there, and has no CANN to load.
    autoload = "TORCH_DEVICE_BACKEND_AUTOLOAD=0"
    info = buildah.run(container, "env", autoload, "vllm-platform", "info")
    assert "ASCEND_PAGED" in info


@contextmanager
def serving(buildah, container, arguments, *env):
    env = ("VLLM_NO_USAGE_STATS=1", "VLLM_HOST_IP=127.0.0.1", *env)
    command = [*buildah.command, "run", *buildah.isolation]
    command += [*(f"--env={setting}" for setting in env), container, "--"]
    command += buildah.config_of("cpu")["Entrypoint"]
    script = buildah.home / "vllm-in-the-image"
    script.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)
    with Server(*arguments, command=script) as server:
        inside = psutil.Process(server.process.pid).children(recursive=True)
        try:
            yield server, next(p.pid for p in inside if "serve" in p.cmdline())
        finally:
            for process in inside:  # which are in a session of their own
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def test_the_readmes_cure_in_the_cpus_image(buildah, bases):
    container = build(buildah, "cpu", bases.cpu())
    _, example, name = shlex.split(WRITE)
    run("python", REPOSITORY / example, buildah.home / name).check_returncode()
    flags = shlex.split(SERVE.removesuffix("--guards off"))[3:]
    arguments, prompt = (buildah.home / name, *flags), "The capital of France is"

    with serving(buildah, container, arguments, "VLLM_PLATFORM_GUARDS=observe") as (
        server,
        _,
    ):
        assert server.complete(prompt).text == "!!!!!!!!"
        assert "Headroom would rescale" in server.log
    with serving(buildah, container, arguments) as (server, pid):
        choice = server.complete(prompt, logprobs=0)
        assert "Using NATIVE_PAGED" in server.log
        # A chroot has no process 1 of its own.
        buildah.run(container, "health-check", pid)
    assert_greedy(DISTILGPT2, choice, "float16")
    assert f'`"{choice.text}"`' in PAGE
    with pytest.raises(AssertionError, match="did not answer"):
        buildah.run(container, "health-check", os.getpid())

"""The images, workflows, alert rules and dashboard, each through its own tool."""

import json
import os
import re
import shutil
import subprocess

import pytest
import yaml

from platform_plugins import envs
from platform_plugins.engine.compat import SUPPORTED_VLLM
from platform_plugins.engine.guarding.metrics import counters
from tests.support.server import REPOSITORY

HARDWARE = {path.name.removesuffix("_plugin") for path in REPOSITORY.glob("*_plugin")}
PATH = f"{REPOSITORY / '.venv/linters/bin'}{os.pathsep}{os.environ['PATH']}"


def tool(name, *arguments, **env):
    if (program := shutil.which(name, path=PATH)) is None:
        pytest.skip(f"needs {name}, which ci/install-linters gets with micromamba")
    done = subprocess.run(
        [program, *map(str, arguments)],
        cwd=REPOSITORY,
        env={**os.environ, "PATH": PATH, **env},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_workflows_pass_actionlint():
    workflows = list(REPOSITORY.glob(".github/workflows/*.yml"))
    assert workflows
    assert not tool("actionlint", *workflows)


def test_the_scripts_pass_shellcheck():
    files = [f for d in ("ci", "docker", "scripts") for f in (REPOSITORY / d).iterdir()]
    scripts = [f for f in files if f.read_text().startswith("#!/usr/bin/env bash")]
    assert all(os.access(script, os.X_OK) for script in scripts)
    assert not tool("shellcheck", *scripts)


def test_the_bug_form_asks_for_info_and_selftest():
    form = yaml.safe_load((REPOSITORY / ".github/ISSUE_TEMPLATE/bug.yml").read_text())
    assert {"info", "selftest"} <= {f["id"] for f in form["body"] if "validations" in f}


def test_the_bake_file_builds_each_image():
    bake = ("bake", "-f", "docker/docker-bake.hcl", "--print")
    targets = json.loads(tool("docker-buildx", *bake, RELEASE="1.2"))["target"]
    assert set(targets) == HARDWARE
    for name, target in targets.items():
        assert target["tags"] == [f"vllm-platform-plugins:1.2-{name}"]
        assert (REPOSITORY / target["dockerfile"]).is_file()


@pytest.mark.parametrize(
    ("profile", "device"),
    [
        ("cuda", "nvidia"),
        ("rocm", "/dev/kfd"),
        ("ascend", "/dev/davinci0"),
        ("cpu", ""),
    ],
)
def test_each_compose_profile_has_one_server_and_its_devices(profile, device):
    flags = ("-f", "docker/compose.yaml", "--profile", profile)
    text = tool("docker-compose", *flags, "config", MODEL="a/b", ARGS="--dtype half")
    (service,) = yaml.safe_load(text)["services"].values()
    assert service["command"] == ["a/b", "--dtype", "half"]
    assert service["ports"][0]["host_ip"] == "127.0.0.1"
    assert device in str(service.get("devices") or service.get("deploy") or "")


@pytest.mark.parametrize("hardware", sorted(HARDWARE))
def test_each_dockerfile(hardware):
    from dockerfile_parse import DockerfileParser

    with open(REPOSITORY / f"docker/{hardware}.Dockerfile", "rb") as file:
        parser = DockerfileParser(fileobj=file)
        base, steps = parser.baseimage, parser.structure
    release = "v{}.{}.".format(*SUPPORTED_VLLM[-1])
    assert base.partition(":")[2].startswith(
        "9.1.0-" if hardware == "ascend" else release
    )
    steps = {step["instruction"]: step["value"] for step in steps}
    assert json.loads(steps["ENTRYPOINT"])[-2:] == ["vllm", "serve"]
    assert steps["HEALTHCHECK"].endswith('["health-check"]')
    # What it runs and copies is in the build's context.
    sent = re.findall("^!(.*)", (REPOSITORY / ".dockerignore").read_text(), re.M)
    for path in re.findall(
        r"(?:docker|scripts)/[\w-]+", f"{steps['RUN']} {steps['COPY']}"
    ):
        assert path.partition("/")[0] in sent
        assert os.access(REPOSITORY / path, os.X_OK)


def test_with_cann_sets_the_environment_and_keeps_the_arguments(tmp_path):
    (script := tmp_path / "set_env.sh").write_text("export CANN=there")
    command = [REPOSITORY / "docker/with-cann", "sh", "-c", 'echo "$CANN $0"', "a  b"]
    env = {**os.environ, "ASCEND_SET_ENV": str(script)}
    assert subprocess.check_output(command, env=env, text=True) == "there a  b\n"


def test_the_alerts_fire_when_they_should():
    assert "SUCCESS" in tool("promtool", "check", "rules", "monitoring/alerts.yml")
    assert "SUCCESS" in tool(
        "promtool", "test", "rules", "tests/operations/alerts_test.yml"
    )


def test_the_kubernetes_manifest():
    import kubernetes_validate

    text = (REPOSITORY / "kubernetes/vllm.yaml").read_text()
    deployment, service, monitor, rule = yaml.safe_load_all(text)
    release = kubernetes_validate.latest_version()
    for built_in in (deployment, service):
        kubernetes_validate.validate(built_in, release, strict=True)
    template = deployment["spec"]["template"]
    (container,) = template["spec"]["containers"]
    container["readinessProbe"]["periodSecond"] = 5
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(deployment, release, strict=True)

    labels, (port,) = template["metadata"]["labels"], container["ports"]
    assert service["spec"]["selector"] == labels
    assert monitor["spec"]["selector"]["matchLabels"] == labels
    assert monitor["spec"]["podMetricsEndpoints"] == [{"port": port["name"]}]
    for kind in ("startup", "readiness", "liveness"):
        asked = container[f"{kind}Probe"]["httpGet"]
        assert asked == {"path": "/health", "port": port["name"]}
    assert {variable["name"] for variable in container["env"]} <= envs.VARIABLES.keys()
    alerts = yaml.safe_load((REPOSITORY / "monitoring/alerts.yml").read_text())
    assert rule["spec"] == alerts


def test_the_dashboard_shows_every_counter(tmp_path):
    dashboard = json.loads((REPOSITORY / "monitoring/dashboard.json").read_text())
    queries = [t["expr"] for panel in dashboard["panels"] for t in panel["targets"]]
    names = {metric.series for metric in counters()}
    assert set(re.findall(r"vllm:\w+", " ".join(queries))) == names
    alerts = (REPOSITORY / "monitoring/alerts.yml").read_text()
    assert set(re.findall(r"vllm:\w+", alerts)) <= names | {"vllm:guard_enabled"}
    rules = [
        {"record": f"q{i}", "expr": q.replace("$__rate_interval", "5m")}
        for i, q in enumerate(queries)
    ]
    (path := tmp_path / "rules.yml").write_text(
        yaml.dump({"groups": [{"name": "g", "rules": rules}]})
    )
    assert "SUCCESS" in tool("promtool", "check", "rules", path)

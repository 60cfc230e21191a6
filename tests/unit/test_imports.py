"""Imports run one way, from the hardware packages down to the kernels."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from platform_plugins.guards import GUARDS
from tests.support.server import REPOSITORY

HARDWARE = {path.name for path in REPOSITORY.glob("*_plugin")}
# A layer may import those with a lower number, and the core's top-level modules.
RANKS = {
    "checks": 0,
    "kernels": 0,
    "host.py": 1,
    "attention": 2,
    "quantization": 2,
    "folders": 3,
    "reference": 3,
    "guards": 4,
}
RANKS |= {"engine": 5, "cli": 6}
SOURCES = [
    path.relative_to(REPOSITORY)
    for package in ("platform_plugins", *sorted(HARDWARE))
    for path in sorted((REPOSITORY / package).rglob("*.py"))
]


def imports_of(path):
    for node in ast.walk(ast.parse((REPOSITORY / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def is_allowed(source, target):
    if target[0] in HARDWARE:
        return target[0] == source[0]
    if source[0] in HARDWARE:
        return True
    rank = RANKS.get(source[1], -1)
    if target[0] == "vllm":
        return rank > 0
    if target[0] == "platform_plugins" and target[1] != source[1]:
        return RANKS.get(target[1], RANKS.get(f"{target[1]}.py", -2)) < rank
    return True


def test_imports_run_one_way():
    assert len(SOURCES) > 20
    assert not [
        f"{path} imports {'.'.join(target)}"
        for path in SOURCES
        for target in imports_of(path)
        if not is_allowed(path.parts, target)
    ]


def test_nothing_imports_a_guard_but_itself_and_the_list_of_guards():
    names = {guard.name for guard in GUARDS}
    assert {"sentinel", "recovery"} <= names
    the_list = Path("platform_plugins/guards/__init__.py")
    assert not [
        f"{path} imports {'.'.join(target)}"
        for path in SOURCES
        for target in imports_of(path)
        if target[:2] == ["platform_plugins", "guards"]
        and target[2] in names
        and list(path.parts[:3]) != target[:3]
        and path != the_list
    ]


def test_the_engine_names_no_guard():
    names = {guard.name for guard in GUARDS}
    assert not [
        f"{path} names {node.value}"
        for path in SOURCES
        if path.parts[1:3] == ("engine", "guarding") and path.name != "flags.py"
        for node in ast.walk(ast.parse((REPOSITORY / path).read_text()))
        if isinstance(node, ast.Constant) and node.value in names
    ]


@pytest.mark.parametrize(
    "module",
    [
        *(
            f"platform_plugins.{name}"
            for name in ("engine.entry_points", "api", "guards.dispatcher")
        ),
        *sorted(HARDWARE),
    ],
)
def test_what_every_process_loads_is_light(module):
    code = f"import sys, {module}; assert not {{'torch', 'vllm'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

"""Whatever the source imports is declared, and the pins lie within what is declared."""

import ast
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DEVELOPERS_EXTRAS = {"dev", "bench"}
# CUDA builds of torch bring the one release of Triton that they work with.
COMES_WITH_TORCH = {"triton"}


def users_requirements():
    extras = PROJECT["optional-dependencies"]
    lines = [line for name in extras.keys() - DEVELOPERS_EXTRAS for line in extras[name]]
    requirements = map(Requirement, PROJECT["dependencies"] + lines)
    return {canonicalize_name(x.name): x for x in requirements}


def imported_packages():
    modules = set()
    for file in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"manyhot"}


def test_every_import_is_declared():
    declared, distributions = users_requirements().keys(), packages_distributions()
    undeclared = [
        package
        for package in imported_packages() - COMES_WITH_TORCH
        if declared.isdisjoint(map(canonicalize_name, distributions.get(package, [package])))
    ]
    assert undeclared == []


@pytest.mark.parametrize(("absent", "shown"), [("torch", "Classifier"), ("lightning", "Ragged")])
def test_help_works_without_an_extra(absent, shown):
    code = f"""if True:
        import inspect, sys
        import manyhot, scipy.stats
        sys.modules[{absent!r}] = None
        assert {shown!r} in dict(inspect.getmembers(manyhot))
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_pinned_compiler_is_one_that_users_may_install():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    for name in ("numba", "llvmlite", "torch"):
        assert pins[name] in users_requirements()[name].specifier

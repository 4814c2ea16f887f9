"""The benchmarks need peers and minutes, so these tests only keep them from going stale."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = sorted((ROOT / "benchmarks").rglob("*.py"))
SCRIPTS = {
    (path.parent.name, path.stem)
    for path in (ROOT / "benchmarks").glob("*/[!_]*.py")
    if path.parent.name != "common"
}


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_all_that_the_benchmarks_import_from_manyhot_exists():
    nodes = [node for path in MODULES for node in ast.walk(ast.parse(path.read_text()))]
    imported = {
        (node.module, alias.name)
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("manyhot")
        for alias in node.names
    }
    assert imported
    assert [x for x in imported if not hasattr(importlib.import_module(x[0]), x[1])] == []


def test_the_manual_gives_the_command_of_each_script_and_of_no_other():
    page = (ROOT / "docs" / "benchmarks.md").read_text()
    assert set(re.findall(r"`(?:python -m )?benchmarks (\w+) (\w+)", page)) == SCRIPTS


def test_the_command_alone_lists_every_subject_and_script():
    words = set(re.findall(r"\w+", benchmarks().stdout))
    assert {name for script in SCRIPTS for name in script} <= words


def test_a_script_that_fails_is_named_and_fails_the_command(tmp_path):
    done = benchmarks("--public", tmp_path, "--generated", tmp_path, "recommending", "lists")
    assert done.returncode
    assert "lacks gowalla.train" in done.stderr
    assert "These failed: lists" in done.stderr

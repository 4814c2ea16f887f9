"""Run the examples in the README and the docs: `python` blocks, and `console` blocks' commands."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from logs import command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ manyhot (.*)\n((?:[^$\n].*\n|\n)*)", re.MULTILINE)


def lines_of(output):
    """A decimal's last digit may differ between processors, so only its place is compared."""
    return set(re.sub(r"\d+\.\d+", "#", output).splitlines())


@pytest.mark.parametrize(
    "page", [x for x in PAGES if BLOCK.search(x.read_text())], ids=lambda x: x.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for number, (language, code) in enumerate(BLOCK.findall(page.read_text())):
        if language == "python":
            (script := tmp_path / f"example_{number}.py").write_text(code)
            names = runpy.run_path(str(script), names)
            continue
        for line, shown in COMMAND.findall(code.replace("\\\n", "")):
            status, output, error = command(*shlex.split(line, comments=True))
            assert status == 0, (line, error)
            assert lines_of(shown) - {"..."} <= lines_of(output), (line, output)


def without_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The page's headings, as GitHub spells them in links."""
    headings = re.findall(r"^#+ (.*)", without_blocks(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", without_blocks(page))
    links = re.findall(r"\]\((?!https?:)([^)]+)", prose)
    assert [link for link in links if not leads_somewhere(page, link)] == []

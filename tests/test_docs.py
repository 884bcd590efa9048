"""The examples in the docs, as typed. Those marked `sh` or `py` are too slow to run, or need what is not here."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import capsbench
from capsbench.settings.study import declare

from helpers import ROOT

PRINTED = {  # by each page's examples
    "start.md": "dynamic +-?0",
    "studies.md": "Does EM routing help",
    "data.md": r"50\.png\W+rectangle",
    "extending.md": r"(?s)attract@\w+ \(scale=4\).*patches@",
    "pretrained.md": "parts assigned",
    "findings.md": "cnn-matched",
    "speed.md": "dynamic",
    "reference.md": "invert@",
}


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), flags=re.DOTALL)


@pytest.mark.parametrize(("page", "expected"), PRINTED.items())
@pytest.mark.slow
def test_the_examples_run(page, expected):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    out = ""
    for language, code in blocks(page):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif shell := {"bash": ["bash", "-ec"], "python": [sys.executable, "-c"]}.get(language):
            done = subprocess.run([*shell, code], env=environment, capture_output=True, text=True)
            assert done.returncode == 0, (code, done.stdout, done.stderr)
            out += done.stdout
    assert re.search(expected, out)


def test_no_page_has_examples_that_are_not_run():
    pages = (page.name for page in ROOT.glob("docs/*.md"))
    assert {page for page in pages if {"bash", "python"} & dict(blocks(page)).keys()} == PRINTED.keys()


def test_the_example_study_loads():
    Path("study.toml").write_text(next(code for language, code in blocks("studies.md") if language == "toml"))
    assert [grid.get("lr") for grid in declare("study.toml").grids] == [[1e-3, 3e-3], None]


def test_links_lead_to_files():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "results/README.md"]:
        for target in re.findall(r'(?:\]\(|src=")([^)#:"]+)[#)"]', page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)


def test_the_development_page_lists_the_layers_that_the_linter_holds():
    layers = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]["layers"]
    rows = re.findall(
        r"^\| (`.*?) \|", (ROOT / "docs/development.md").read_text().partition("## The packages")[2], flags=re.MULTILINE
    )
    assert [" | ".join(re.findall(r"\w+", row)) for row in rows] == layers[::-1]


def test_the_reference_has_every_public_name_and_each_has_a_docstring():
    listed = re.findall(r"^::: .*\.(\w+)$", (ROOT / "docs/reference.md").read_text(), flags=re.MULTILINE)
    assert sorted(listed) == sorted(capsbench.__all__)
    assert [name for name in listed if (getattr(capsbench, name).__doc__ or f"{name}(").startswith(f"{name}(")] == []


def test_the_version_is_the_same_everywhere():
    assert f"\nversion: {capsbench.__version__}\n" in (ROOT / "CITATION.cff").read_text()
    assert re.findall(r"## (.*)", (ROOT / "CHANGELOG.md").read_text())[0] == capsbench.__version__

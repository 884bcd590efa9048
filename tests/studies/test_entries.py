"""Entering a router, and verifying the entry."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from capsbench.records.results import Results
from capsbench.report.answers import answer
from capsbench.report.leaderboard import citations
from capsbench.settings.definition import TUNING_SEED, digest
from capsbench.settings.entry import entry
from capsbench.settings.study import declare
from capsbench.studies.planning import plan_study

from helpers import ROUTERS, SINKHORN, declared, records, report_of, seeds

SUITE = "version=1\nrouter=['none','static']\npreset='quick'\ndataset='digits'\nseeds=3\ntune=true\ntrials=4\n"
HERE = ["--no-mlflow", "--device", "cpu"]


@pytest.fixture
def suite(cli, monkeypatch):
    """A tiny one in the leaderboard's place, with its published runs; and a new router."""
    Path("tiny.toml").write_text(f"{SUITE}channels=8\ntypes=2\nbatch_size=16\nmax_steps=30\ntest_limit=200")
    for module in ("settings.entry", "api.entries"):
        monkeypatch.setattr(f"capsbench.{module}.SUITES", ["tiny.toml"])
    monkeypatch.setattr("capsbench.api.results.PUBLISHED_DIR", Path("published"))
    cli("matrix", "tiny.toml", "--results-dir", "published", *HERE)
    cli("new-router", "mine")


def test_an_entry_from_its_estimate_to_its_verification(cli, suite):
    assert "no published study has runs on mnist" in cli("enter", "mine.py", "--dataset", "mnist", code=1).err.lower()
    assert "runs left will take roughly" in cli("enter", "mine.py", "--dry-run").out and not Path("results").exists()
    out = " ".join(cli("enter", "mine.py", *HERE).out.split())
    assert {(r.settings.router, r.settings.seed) for r in records()} == {("mine", s) for s in (0, 1, 2, TUNING_SEED)}
    assert "Leaderboard, version 1" in out and re.search("mine ranks [123] of 3", out)
    for flags in ([], ["--published"]):
        (finding,) = json.loads(cli("report", *flags, "--format", "json").out)["findings"][-1:]
        assert "mine@" in finding and "missing" not in cli("status").out

    folder = Path("entries/mine")
    names = {"README.md", "figure.pdf", "figure.png", "figure.tex", "methods.tex", "mine.py", "references.bib"}
    assert {path.name for path in folder.iterdir()} == names | {"runs", "table.tex"}
    assert not any(str(Path.cwd()) in path.read_text() for path in folder.rglob("*.json"))
    assert "rose linearly over the first" in (folder / "methods.tex").read_text()
    assert (folder / "table.tex").read_text().count(r"$\times$") == 3  # the published routers have step times too
    assert "with identical weights" in " ".join(cli("verify", folder).out.split())

    seed = next(record for record in records() if record.settings.seed == 1)
    tampered = {
        "FAIL table.tex is what": lambda file: file.write_text(
            json.dumps((old := json.loads(file.read_text())) | {"metrics": old["metrics"] | {"test_accuracy": 0}})
        ),
        "FAIL It has every search": lambda file: shutil.rmtree(file.parent),
        "FAIL table.tex": lambda file: (file.parents[2] / "table.tex").write_text("99.9"),
        "FAIL Each record": lambda file: file.write_text(json.dumps(json.loads(file.read_text()) | {"step": 99})),
    }
    for number, (message, tamper) in enumerate(tampered.items()):
        tamper(shutil.copytree(folder, Path(f"copy{number}")) / "runs" / seed.run_id / "record.json")
        assert message in " ".join(cli("verify", f"copy{number}", "--run", seed.run_id, code=1).out.split())
    (folder / "mine.py").write_text((folder / "mine.py").read_text() + "\nSWAPPED = 1\n")
    assert "--trust-source" in cli("verify", folder, code=1).err
    assert "FAIL  It planned" in cli("verify", folder, "--trust-source", code=1).out
    assert "is no entry" in cli("verify", "published", code=1).err


def test_the_folder_holds_the_version_that_was_entered_last(cli, suite):
    first = Path("mine.py").read_text()
    for source in (first, first.replace("* pose", "* pose / 2"), first):
        Path("mine.py").write_text(source)
        cli("enter", "mine.py", *HERE)
    assert Path("entries/mine/mine.py").read_text() == first
    assert {record.settings.router_source for record in records("entries/mine/runs")} == {first}
    cli("verify", "entries/mine")


def test_a_built_in_router_with_an_option_is_told_from_its_rival(cli, suite):
    assert "static (weight_std=30) ranks" in " ".join(cli("enter", "static", "-o", "weight_std=30", *HERE).out.split())


def test_only_the_suite_has_its_version():
    changes = [{"axes": {"dataset": ["digits"]}}, {"margin": 30}, {"seeds": 3}, {"trials": 4}, {"baseline": "em"}]
    assert [declare("leaderboard", **change).version for change in changes] == [None] * 5
    assert declare("leaderboard", {"router": ["none", "em"]}, tune=True).version == 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_a_rehearsal_leaves_files_that_compile_with_their_citations(cli):
    out = cli("enter", "max-min", "--rehearse", "--device", "cpu", "--out", "entry").out
    assert "max-min ranks" in out and not Path("results").exists()
    lines = [r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"]
    lines += [rf"\input{{{name}}}" for name in ("methods", "table", "figure")]
    Path("entry/paper.tex").write_text(
        "\n".join([*lines, r"\bibliographystyle{plain}\bibliography{references}\end{document}"])
    )
    for tool in ("pdflatex", "bibtex", "pdflatex", "pdflatex"):
        done = subprocess.run([tool, "paper"], cwd="entry", capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stdout[-2000:]
    assert "undefined" not in done.stdout and "Max-Min" in Path("entry/paper.bbl").read_text().title()


def test_a_change_to_the_suite_needs_a_new_version():
    suite = declare("leaderboard")
    rows = [row for row in plan_study(suite, bf16=False).rows if row.settings.router == "none"]
    protocol = [[row.settings.run_id, row.seeds, row.tuned_on.run_id, row.trials] for row in rows]
    assert {suite.version: digest([protocol, suite.margin])[:12]} == {2: "cc26083ebbae"}
    assert {router for grid in suite.grids for router in grid["router"]} == set(ROUTERS) - {"slot-attention"}
    assert len(citations(ROUTERS)) == len(set(ROUTERS) - {"none", "static", "hough"})


def test_an_entrant_meets_the_routers_and_controls_of_each_board():
    rows = plan_study(entry(SINKHORN, {}), bf16=False).rows
    rivals = {(row.settings.dataset, row.settings.method) for row in rows if row.is_published}
    assert rivals == {(r.settings.dataset, r.settings.method) for r in plan_study(declare("leaderboard"), False).rows}
    assert {("cifar10", "cnn"), ("parts", "hough"), ("parts", "mlp-wide")} <= rivals and (
        "parts",
        "graph",
    ) not in rivals
    assert [(row.settings.router, row.trials) for row in rows if not row.is_published] == [("sinkhorn", 10)] * 4


def test_images_and_scenes_have_boards_of_their_own():
    plan = declared(name="suite", router=["none", "em", "graph"], dataset=["mnist", "parts"])
    plan.study.version = 2
    made = [run for name, score in {"none": 0.8, "em": 0.7, "graph": 0.9}.items() for run in seeds(score, router=name)]
    made += seeds(0.6, 0, router="none", dataset="parts") + seeds(0.9, router="em", dataset="parts")
    boards = report_of(Results(made, plans=[plan])).leaderboards
    assert {table.heading: [row[1].text for row in table.rows] for table in boards} == {
        "Leaderboard for single images, version 2": ["graph", "none", "em"],
        "Leaderboard for scenes, version 2": ["em", "none"],
    }


def test_a_router_that_needs_a_grid_is_entered_on_images_alone():
    Path("gridded.py").write_text("from capsbench import Router\n\nclass Gridded(Router):\n    needs_grid = True\n")
    assert {name for grid in entry("gridded.py", {}).grids for name in grid["dataset"]} == {"fashion-mnist", "cifar10"}


def test_a_board_shows_gains_ties_and_what_couplings_are_worth():
    plan = declared(name="suite", router=["none", "em", "dynamic", "vb"])
    plan.study.version = 1
    made = seeds(0.8, 0, router="none") + seeds(0.9, router="em") + seeds(0.901, -1) + seeds(0.7, router="vb")
    (table,) = report_of(Results(made, plans=[plan])).leaderboards
    texts = [[entry.text for entry in row] for row in table.rows]
    ranks = [["1", "dynamic", "2"], ["2", "em", "1"], ["3", "none", ""], ["4", "vb", ""]]
    assert [[rank, name, level] for rank, name, _, level, *_ in texts] == ranks
    assert texts[1][2:] == ["+10.03 [+9.65, +10.41]", "1", "90.03 ± 0.15", "1.00×", texts[1][6], "40.0"]


def test_those_that_fare_alike_share_a_sentence_which_names_only_what_differs():
    plan = declared(router=["none", "em"], shared_weights=[False, True], baseline="shared_weights=false")
    shared = {"options.shared_weights": True}
    made = seeds(0.8, 0, router="none") + seeds(0.8, 0, router="em")
    made += seeds(0.85, router="none", **shared) + seeds(0.95, router="em", **shared)
    (study,) = report_of(Results(made, plans=[plan])).studies
    assert answer(study).text == (
        "shared_weights=true is better than shared_weights=false for em and no routing on mnist, by 5.0 to 15 points."
    )

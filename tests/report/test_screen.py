"""The answer in a terminal of 80 columns."""

import json
import re
from pathlib import Path

import pytest

from capsbench.cli import app
from capsbench.report.answers import answers
from capsbench.report.sections import SECTIONS
from capsbench.report.table import in_points

from helpers import fake_record, report_of, sample, seeds, store, tiny


def four_routers():
    made = seeds(0.9, 0, router="none") + seeds(0.95, router="em") + seeds(0.9501, -1, router="attention") + seeds(0.9)
    for record in made[3:6]:
        record.metrics.train_images_per_second /= 2
    return made


def test_the_answer_fits_one_screen_and_says_who_leads(cli):
    store(four_routers())
    result = cli("report")
    lines, text = (result.out + result.err).splitlines(), " ".join(result.out.split())
    assert len(lines) <= 24 and max(map(len, lines)) <= 80 and "not run" not in text
    assert "mnist: em has the highest mean, but is not shown to beat attention." in text
    assert "em is better than no routing: +5.03 points, n=3, untuned, 2.0× the time." in text
    assert re.search(r"dynamic against no routing is undecided: \+0.03 points, .*; about \d+ seeds would decide.", text)


@pytest.mark.parametrize(
    ("accuracies", "count", "lead"),
    [
        ((0.9, 0.9), 3, "dynamic and the no-routing baseline tie."),
        ((0.9, 0.903), 3, "no leader; dynamic and the no-routing baseline cannot be told apart."),
        ((0.9, 0.8), 3, "the no-routing baseline leads."),
        ((0.8, 0.9), 1, "dynamic has the highest mean, but it takes 3 seeds to tell."),
    ],
)
def test_who_leads(accuracies, count, lead):
    made = seeds(accuracies[0], 0, router="none", dataset="digits") + seeds(accuracies[1], dataset="digits")
    made = [record for record in made if record.settings.seed < count]
    assert list(answers(report_of(made).studies[0], [])) == [f"digits: {lead}"]


@pytest.mark.parametrize(
    ("interval", "shown"),
    [((-0.000046, 0.0007), "[−0.005, +0.07]"), ((-0.01, 0.00002), "[−1.00, +0.002]"), ((0, 0), "[+0.00, +0.00]")],
)
def test_an_interval_shows_whether_it_holds_zero(interval, shown):
    assert in_points(interval) == shown


def test_every_section_fits_and_no_word_is_broken(cli):
    store(sample())
    shown = cli("report", "--section", "all").out
    tables = json.loads(cli("report", "--format", "json").out)["tables"]
    words = {word for t in tables for row in t["rows"] for entry in row for word in entry["text"].split()}
    assert max(map(len, shown.splitlines())) <= 80 and words - {"n/a"} <= set(shown.split())
    assert all(any(e["text"] != "n/a" for row in table["rows"] for e in row[2:] or row) for table in tables)
    assert "Published claims" in (claims := cli("report", "--section", "claims").out) and "Verdicts" not in claims
    assert "give nothing for probes" in cli("report", "--section", "probes", code=1).err
    assert all(name in cli("report", "--section", "clams", code=1).err for name in SECTIONS)


def test_an_ablation_is_one_table():
    made = [r for lr in (1e-4, 3e-4, 1e-2) for router in ("none", "em") for r in seeds(0.5 + lr, router=router, lr=lr)]
    accuracy, verdicts = (
        [table for table in report_of(made).tables if table.name.startswith(starts)]
        for starts in ("ablation", "verdicts")
    )
    assert [table.columns for table in accuracy] == [["Data set", "Router", "0.0001", "0.0003", "0.01"]]
    assert [row[1].text for table in verdicts for row in table.rows] == [
        f"em (lr={lr})" for lr in (0.0001, 0.0003, 0.01)
    ]
    assert len(verdicts) == 1


def test_a_label_holds_what_sets_a_run_apart():
    choices = [{}, {"lr": 0.1}, {"options.iterations": 2}, {"recon_weight": 0}, {"decoder": "unmasked"}]
    assert len({fake_record(**own).title for own in choices}) == 5
    assert fake_record(lr=0.1, **choices[2]).title == "dynamic (iterations=2) on mnist (standard, lr=0.1, seed 0)"


def test_a_router_can_be_given_a_name(cli):
    cli("new-router", "sinkhorn")
    store(seeds(0.9, router="none") + seeds(0.95, router="sinkhorn.py"))
    out = cli("report", "--name", "sinkhorn=Sinkhorn (ours)", "--name", "none=No routing").out
    assert "Sinkhorn (ours) is better than No routing" in out and "@" not in out
    assert "one name" in cli("report", "--name", "sinkhorn=none", code=1).err
    assert "has runs" in cli("report", "--name", "em=EM", code=1).err


def test_every_command_fits_80_columns_and_ends_by_naming_the_next(cli):
    run_id = json.loads(cli("run", *tiny(), "--no-mlflow", "--json").out)["run_id"]
    Path("set").mkdir()
    commands = [
        ["run", *tiny(seed=1, lr=0.01, flip=True), "--no-mlflow"],
        ["matrix", *tiny(router="none"), "--seeds", 1, "--no-mlflow"],
        ["matrix", *tiny(), "--dry-run", "--tune"],
        ["evaluate", run_id, "--probe", "rotation,couplings", "--no-mlflow"],
        ["predict", run_id, f"results/runs/{run_id}/reconstructions.png"],
        ["bench", "--preset", "quick", "--router", "none", "--batch-size", 2, "--rounds", 1, "--no-startup"],
        *(["status"], ["report"], ["sync"], ["data", "digits"], ["reproduce", run_id]),
        *(["new-router", "mine"], ["check", "none"]),
    ]
    for command in commands:
        result = cli(*command)
        lines = (result.out + result.err).replace(str(Path.cwd()), ".").splitlines()
        assert max(map(len, lines)) <= 80 and re.search(r"Next: (.*\\\n)*.*\n$", result.err), result
    for command in app.registered_commands:
        assert max(map(len, cli(command.callback.__name__.replace("_", "-"), "--help").out.splitlines())) <= 80
    assert {"The router:", "The network:", "Training:"} <= set(cli("run", "--help").out.splitlines())

"""Verdicts that do not depend on the view, and that say what they rest on."""

import json
import shlex
from datetime import timedelta
from pathlib import Path

import pytest

from capsbench.report.answers import answers

from helpers import fake_record, report_of, seeds, store, tables_of


def verdicts(made, name="verdicts-standard", **options):
    (table,) = (table for table in report_of(made, **options).tables if table.name == name)
    return {row[1].text: (row[6].value, row[7].text) for row in table.rows}, " ".join(table.notes)


def printed(cli, *flags):
    tables = json.loads(cli("report", "--format", "json", *flags).out)["tables"]
    return next(table for table in tables if table["name"].startswith("verdicts"))


def test_narrowing_the_view_changes_no_verdict(cli):
    store(seeds(0.9, 0, router="none") + seeds(0.905, router="attention") + seeds(0.9, router="em") + seeds(0.9))
    whole, narrow = printed(cli), printed(cli, "--router", "attention", "--dataset", "mnist")
    assert narrow["rows"] == whole["rows"][:1] and 0.05 < narrow["rows"][0][6]["value"] < 3 * 0.05
    assert "ran over this many comparisons: 3 on mnist." in narrow["notes"][0]


def test_an_older_version_of_a_loose_router_is_named_and_counts_as_one_more_try(cli):
    cli("new-router", "mine")
    others, older = seeds(0.9, 0, router="none") + seeds(0.92), seeds(0.91, router="mine.py")
    Path("mine.py").write_text(Path("mine.py").read_text().replace("* pose", "* pose / 2"))
    newer = seeds(0.907, router="mine.py")
    for record in newer:
        record.started += timedelta(days=1)
    (now, _), (both, _) = (verdicts(others + runs) for runs in (newer, older + newer))
    assert both.keys() - now.keys() == {f"{older[0].settings.method} (older version)"}
    assert both["dynamic"][0] == pytest.approx(1.5 * now["dynamic"][0])


def test_a_verdict_says_that_it_is_untuned_unless_both_rates_were_chosen_from_inside_a_grid():
    def grid(router, best):
        rates = (0.001, 0.002, 0.004)
        accuracy = 0.9 if router == "none" else 0.95
        return [r for lr in rates for r in seeds(accuracy, router=router, lr=lr, validation=0.5 + 0.1 * (lr == best))]

    made = grid("none", 0.002) + grid("em", 0.002) + grid("dynamic", 0.004)
    assert {word for _, word in verdicts(made)[0].values()} == {"better (untuned)"}
    chosen = verdicts(made, "verdicts-standard-best-lr", select="lr")[0]
    assert chosen["em"][1] == "better (rate-sensitive)"
    assert chosen["dynamic"][1] == "better (rate at an edge, rate-sensitive)"
    assert "dynamic is better than no routing: +5.00 points, n=3, untuned" in report_of(made).findings[0]


def test_a_note_says_what_differs_between_runs():
    made = seeds(0.9, router="none") + seeds(0.95)
    assert "differ" not in verdicts(made)[1].lower().replace("difference", "")
    for record in made[2::3]:
        record.environment.hardware.name = "B"
    made[0].environment.libraries["torch"] = "2.11"
    made[0].environment.code["source_sha256"] = "abcdef0123"
    notes = verdicts(made)[1]
    assert "differ in capsbench's source (abcdef01, unknown) and hardware (A, B) and torch (2.11, unknown)." in notes


def test_speeds_of_different_hardware_or_back_ends_never_share_a_table():
    made = [fake_record(router=router, hardware={"device": "cpu"}) for router in ("none", "em", "dynamic")]
    made[1].execution.kernels, made[2].environment.hardware.name = ["native-avx2"], "B"
    tables = [table for table in report_of(made).tables if table.name.startswith("throughput")]
    assert [len(table.rows) for table in tables] == [1, 1, 1]


def test_the_decoder_gets_verdicts():
    made = seeds(0.9, 0, router="none") + seeds(0.95, 0) + seeds(0.9, 0.1, router="none", recon_weight=0)
    rows = tables_of(made + seeds(0.9, recon_weight=0))["verdicts-standard"]
    assert {(row[1], row[2]): row[7] for row in rows if "recon" not in row[2]} == {
        ("dynamic", "none"): "better (untuned)",
        ("none (recon_weight=0)", "none"): "equivalent (untuned)",
        ("dynamic (recon_weight=0)", "dynamic"): "worse (untuned)",
    }


def test_a_gap_inside_the_margin_is_negligible_and_routers_are_ranked_against_each_other():
    made = (
        seeds(0.9, 0, router="none") + seeds(0.9006, 0) + seeds(0.95, 0.1, router="em") + seeds(0.95, 0.11, router="vb")
    )
    tables, (study,) = tables_of(made), report_of(made).studies
    assert tables["verdicts-standard"][0][7] == "negligible gain (untuned)"
    assert [(row[1], row[2], row[7].split()[0]) for row in tables["ranking-standard"]] == [
        *(("vb", "em", "equivalent"), ("vb", "dynamic", "better"), ("em", "dynamic", "better"))
    ]
    assert list(answers(study, [])) == ["mnist: vb and em tie for the lead."]


def test_uneven_classes_go_by_balanced_accuracy():
    made = seeds(0.5, 0, router="none") + seeds(0.9)
    for record, balanced in zip(made, (0.7, 0.7, 0.7, 0.55, 0.56, 0.55), strict=True):
        record.data.test_counts, record.metrics.balanced_accuracy = [9000, 1000], balanced
    found, notes = verdicts(made)
    assert found["dynamic"][1] == "worse (untuned)" and "balanced over the classes on mnist" in notes


def test_the_next_command_keeps_the_users_choices_and_a_section_narrows_every_format(cli):
    store(seeds(0.9, router="none") + seeds(0.95), "my runs")
    flags = ["--results-dir", "my runs", "--baseline", "dynamic", "--name", "dynamic=Ours, at last"]
    suggested = cli("report", *flags).err.partition("Next: ")[2].replace("\\\n", "")
    assert shlex.split(suggested) == ["capsbench", "report", *flags, "--out", "report"]
    for format in ("latex", "markdown", "csv"):
        out = cli("report", *flags, "--format", format, "--section", "accuracy").out
        assert "Test accuracy" in out and "untuned" not in out and "Methods" not in out


def test_every_results_folder_is_read_and_no_repeated_flag_is_dropped_in_silence(cli):
    store([*seeds(0.9, router="none"), fake_record(status="failed")], "a")
    store(seeds(0.9, router="none")[:1] + seeds(0.95), "b")
    assert printed(cli, "--results-dir", "a", "--results-dir", "b")["rows"][0][3]["value"] == 3
    assert "no runs in typo" in cli("report", "--results-dir", "a", "--results-dir", "typo").err
    assert "--results-dir is given 2 times" in cli("status", "--results-dir", "a", "--results-dir", "b").err
    assert "--format is given 2 times" in cli("report", "--results-dir", "a", "--format=csv", "--format", "json").err

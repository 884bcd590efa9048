import csv
import io
import json
import shlex
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from capsbench.records.results import Results, read_results
from capsbench.report.formats import to_markdown

from helpers import NASTY, RUNS, fake_record, records, report_of, sample, store, tables_of, tiny

GOLDEN = Path(__file__).with_name("golden.md")


def test_the_tables_are_the_golden_ones_in_any_order_of_records():
    assert to_markdown(report_of(Results(sample()))) == GOLDEN.read_text(encoding="utf-8")
    assert tables_of(sample()) == tables_of(sample()[::-1])


def test_fault_21_an_error_rate_is_the_share_of_wrong_images():
    claims = {row[0]: row[2:4] for row in tables_of([fake_record(9932 / 10_000, preset="paper")])["claims"]}
    assert claims["MNIST, 3 passes, decoder"] == ["0.68 (n=1)", "inconclusive"]


def test_only_the_stated_protocol_counts_for_a_claim():
    others = [{"preset": "quick"}, {"preset": "paper", "max_steps": 100}, {"dataset": "affnist-synth", "affine": 0.8}]
    found = tables_of([fake_record(seed=seed, **choices) for choices in others for seed in range(3)])
    assert {row[2] for row in found["claims"]} == {"not run"}
    assert "accuracy-paper" not in found and "accuracy-paper-max-steps-100" in found


def test_a_shortened_run_never_passes_for_a_standard_one():
    made = [fake_record(), fake_record(max_steps=9), fake_record(dataset="cifar10", epochs=2)]
    (table,) = (table for table in report_of(made).tables if table.name == "accuracy-standard")
    assert table.columns == ["Router", "mnist", "cifar10 (epochs=2)"]
    assert [row[0].text for row in table.rows] == ["dynamic", "dynamic (max_steps=9)"]


def test_seven_seeds_make_one_ensemble():
    store([fake_record(preset="paper", dataset="cifar10", seed=seed) for seed in range(7)])
    for number, folder in enumerate(RUNS.iterdir()):
        presence = np.array([[0.6, 0.5], [0.5, 0.4]] if number else [[0, 0.9], [0.5, 0.4]])  # one is sure, and right
        save_file({"presence": presence, "label": np.array([[1], [1]])}, folder / "predictions.safetensors")
    assert ["50.00 (n=1)", "inconclusive"] in [row[2:4] for row in tables_of(read_results(RUNS))["claims"]]


def test_fault_16_select_goes_by_validation_accuracy_on_shared_seeds():
    made = [fake_record(0.99, 0.5, lr=0.1), fake_record(0.99, 1.0, lr=0.1, seed=1), fake_record(0.6, 0.6, lr=0.01)]
    made.append(fake_record(status="diverged", lr=1.0))
    assert tables_of(made, select="lr")["accuracy-standard-best-lr"] == [["dynamic", "60.00 (n=1), lr=0.01 (of 3)"]]
    assert "chosen for each data set" in to_markdown(report_of(made, select="lr"))


def test_a_router_is_compared_with_the_baseline_that_shares_its_options():
    shared = {"options.shared_weights": True}
    made = [fake_record(router=router, **options) for router in ("none", "em") for options in ({}, shared)]
    assert [row[1:3] for row in tables_of(made)["verdicts-standard"]] == [
        ["none (shared_weights=true)", "none"],
        ["em", "none"],
        ["em (shared_weights=true)", "none (shared_weights=true)"],
    ]


def test_two_data_sets_of_one_name_are_not_pooled():
    own = {"scale_votes": True, "standardise": "dataset", "stride": None}
    first, second = fake_record(name="pets/", **own), fake_record(name="pets/", seed=1, **own)
    second.settings = second.settings.model_copy(update={"data_hash": "123456"})
    assert tables_of([first, second])["accuracy-standard"] == [["dynamic", "90.00 (n=1)", "90.00 (n=1)"]]


def test_the_command_for_a_missing_cell_fills_it(cli):
    cli("run", *tiny(router="em", epochs=1, flip=True), "--iterations", 2, "--no-mlflow")
    cli("run", *tiny(router="none", epochs=1, flip=True, seed=1), "--no-mlflow")
    command = next(command for what, command in tables_of(records())["not-run"] if what.startswith("em"))
    cli(*shlex.split(command)[1:], "--no-mlflow", "--device", "cpu")
    assert not any(what.startswith("em") for what, _ in tables_of(read_results(RUNS))["not-run"])


def test_damaged_and_newer_records_are_named_and_left_out(cli):
    store([fake_record(seed=seed) for seed in range(5)])
    cut, newer, hollow, listed, _ = sorted(RUNS.glob("*/record.json"))
    cut.write_text(cut.read_text()[:99])
    newer.write_text(json.dumps({"format_version": 99}))
    hollow.write_text(json.dumps(json.loads(hollow.read_text()) | {"metrics": None}))
    listed.write_text("[]")
    for format in ("terminal", "markdown", "csv", "latex", "json"):
        out = " ".join(cli("report", "--format", format).out.split())
        assert (
            "(n=1)" in out and "Upgrade capsbench" in out and all(p.parent.name in out for p in (cut, hollow, listed))
        )


def test_a_record_with_a_later_releases_setting_is_not_called_damaged(cli):
    store([fake_record(), later := fake_record(seed=1)])
    file = RUNS / later.run_id / "record.json"
    file.write_text(file.read_text().replace('"seed":1', '"seed":1,"warp":9'))
    assert "Upgrade" in (err := cli("report").err) and "damaged" not in err


def test_names_stay_text(cli):
    store([fake_record(name=NASTY, router=router, seed=seed) for router in ("none", "em") for seed in range(3)])
    assert NASTY in cli("report").out
    assert json.loads(cli("report", "--format", "json").out)["tables"][0]["columns"][1] == NASTY
    rows = list(csv.DictReader(io.StringIO(cli("report", "--format", "csv").out)))
    assert (rows[0]["column"], rows[0]["value"], rows[0]["n"]) == (f"'{NASTY}", "90.0", "3")
    assert not any(text.startswith("=") for row in rows for text in row.values())

    from markdown_it import MarkdownIt

    html = MarkdownIt("commonmark").enable("table").render(cli("report", "--format", "markdown").out)
    assert "<th>=a_b &amp; 5% &lt;i&gt;x&lt;/i&gt; | [red]$y$ #1 \\z</th>" in html

"""Probes on finished runs: stored, mirrored and compared."""

import json
import shutil
from pathlib import Path

import pytest

import capsbench
from capsbench.probes.results import probe_version
from capsbench.records.folders import RunFolder
from capsbench.records.schema import ProbeResult
from capsbench.tracking.store import local_uri

from helpers import RUNS, fake_record, records, report_of, store, train, unpack_format

INVERT = """
from capsbench import Probe

class Invert(Probe):
    strengths, unit = (0, 1), "share"

    def perturb(self, images, labels, strength):
        return images.lerp(1 - images, strength)
"""


def evaluate(*arguments, **keywords):
    return capsbench.evaluate(*arguments, **{"mlflow": False, "images": 20} | keywords)


def stored_run(router, seed):
    store([record := fake_record(router=router, seed=seed).model_copy(update={"weights_sha256": "now"})])
    return record


def store_probe(record, name, accuracies, unit="", weights="now"):
    points = [{"strength": strength, "measures": {"accuracy": value}} for strength, value in accuracies.items()]
    fields = {"unit": unit, "images": 1000, "environment": record.environment, "points": points}
    RunFolder(RUNS / record.run_id).write_probe(ProbeResult(probe=name, weights_sha256=weights, **fields))


def test_results_lie_beside_an_unchanged_record_and_are_measured_once(monkeypatch):
    run = train(max_steps=30)
    before = (RUNS / run.run_id / "record.json").read_bytes()
    found = evaluate(run.run_id, probes=["fgsm", "noise"])
    assert set(found.probe) == {"fgsm", "noise"} and (RUNS / run.run_id / "record.json").read_bytes() == before
    assert found[found.strength == 0].accuracy.tolist() == [run.metrics.test_accuracy] * 2
    assert evaluate(run, "noise", strengths=[0.7]).strength.tolist() == [0.7]
    assert evaluate(run, ["fgsm", "noise"], force=True).equals(found) and len(records()[0].probes[1].points) == 7
    monkeypatch.setattr(capsbench.Probe, "measure", None)
    assert evaluate(None, ["fgsm", "noise"]).equals(found)


def test_after_a_change_to_the_attacks_they_run_again_and_never_pool_with_the_old(monkeypatch):
    assert probe_version() == "1", "give the new fingerprint its version in PROBE_VERSIONS"
    run = train()
    evaluate(run, "fgsm", strengths=[0.1])
    monkeypatch.setattr("capsbench.probes.results.PROBE_VERSIONS", {})
    evaluate(run, ["fgsm", "pgd"], strengths=[0.1])
    assert len(records()[0].probes) == 3
    titles = [table.title.partition(":")[0] for table in report_of(records()).tables if table.section == "probes"]
    assert {title.removeprefix("Accuracy (%) under ") for title in titles} == {
        *("strongest attack", "fgsm", "fgsm (earlier code 1)", "pgd")
    }


def test_the_evidence_of_a_record_is_what_its_probes_give():
    run = train(router="em")
    found = evaluate(run, ["rotation", "shuffle", "couplings"]).set_index(["probe", "strength"])
    assert dict(found.accuracy["rotation"]) == run.evidence.rotation_accuracy
    assert found.presence["shuffle", 4] == pytest.approx(run.evidence.shuffled_presence)
    assert found.entropy["couplings", 1] == pytest.approx(run.evidence.coupling_entropy)


def test_a_probe_of_ones_own_reaches_mlflow_and_the_report_on_a_run_of_the_release(cli):
    unpack_format(1, "old")
    shutil.copytree(Path("old", RUNS, "64f30949a97f"), RUNS / "64f30949a97f")
    Path("invert.py").write_text(INVERT)
    assert "invert@" in cli("evaluate", "--probe", "invert.py,noise", "--images", 30).out
    Path("invert.py").write_text(INVERT.replace("1 - images", "0 * images"))
    assert len(json.loads(cli("evaluate", "--probe", "invert.py", "--images", 30, "--json").out)) == 2

    def probe_tables(*flags):
        tables = json.loads(cli("report", "--format", "json", *flags).out)["tables"]
        return [table for table in tables if table["name"].startswith("probe")]

    assert len(probe_tables()) == 3 and probe_tables() == probe_tables("--from-mlflow", local_uri(RUNS))


def test_transfer_takes_the_next_seed_of_a_router_or_a_named_run(cli):
    first, second, target, cnn = train(router="none"), train(router="none", seed=1), train(), train(model="cnn")
    found = evaluate(None, ["transfer", "vote-attack"], strengths=[0.1], images=4)
    sources = {r.run_id: result.source_run for r in records() for result in r.probes if result.source_run}
    assert sources == {second.run_id: first.run_id} | dict.fromkeys(
        (r.run_id for r in (first, target, cnn)), second.run_id
    )
    assert len(found) == 7 and set(found.probe) == {"transfer from none", "vote-attack"}
    named = evaluate(target, "transfer", strengths=[0.1], source=cnn.run_id[:6])
    assert named.probe.tolist() == [f"transfer from {cnn.run_id}"]


def test_verdicts_under_a_probe_are_corrected_over_strengths(cli):
    for router, seed in ((router, seed) for router in ("none", "em") for seed in range(3)):
        record, gain = stored_run(router, seed), (router == "em") * (0.2 + seed / 100)
        accuracies = {strength: 0.5 + strength * gain for strength in (0, 1)}
        store_probe(record, "noise", accuracies)
        store_probe(record, "blur", accuracies, weights="earlier")
    found = capsbench.compare(probe="noise")
    assert found.verdict.tolist() == ["undecided (untuned)", "better (untuned)"]
    assert found.difference.tolist() == pytest.approx([0, 0.21]) and found.p[1] == pytest.approx(2 * 7.55e-4, rel=0.01)
    (RUNS / record.run_id / "probes/fgsm-9.json").write_text("{")
    result = cli("report", "--format", "markdown")
    assert "Verdicts under noise" in result.out and "blur" not in result.out and "fgsm-9.json is damaged" in result.err


def test_an_attack_that_fails_on_one_router_does_not_make_it_robust():
    left = {"none": {"pgd": 0.3, "vote-attack": 0.2}, "em": {"pgd": 0.1, "vote-attack": 0.8}, "dynamic": {"pgd": 0.3}}
    for router, seed in ((router, seed) for router in left for seed in range(3)):
        record = stored_run(router, seed)
        for name, accuracy in left[router].items():
            store_probe(record, name, {0.1: accuracy}, unit="epsilon")
    assert capsbench.compare(probe="vote-attack").verdict.tolist() == ["better (one attack, untuned)"]
    found = capsbench.compare(probe="strongest attack")
    assert (found.router.tolist(), found.verdict.tolist()) == (["em"], ["worse (untuned)"])
    assert found.difference.tolist() == pytest.approx([-0.1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--probe fsgm", "Did you mean 'fgsm'"),
        ("--probe fgsm --strength 8", "strengths from 0 to 1, not 8"),
        ("--strength much", "--strength cannot be 'much'"),
        ("zzz", "no run 'zzz'"),
        ("", "has its weights"),
    ],
)
def test_bad_input(cli, flags, message):
    store([fake_record()])
    assert message in cli("evaluate", *flags.split(), code=1).err


def test_runs_at_different_rates_share_one_table_in_the_terminal(cli):
    train(router="none", lr=0.01), train()
    out = cli("evaluate", "--probe", "noise", "--strength", 0, "--images", 5, "--no-mlflow").out
    assert out.count("Accuracy (%)") == 1 and "lr=0.01" in out and "dynamic" in out

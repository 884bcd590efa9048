"""Publishes the plans and finished runs of the folder where they were trained, or withdraws a study.

    python results/collect.py FOLDER
    python results/collect.py --withdraw STUDY

Weights are not published, so it first measures and draws all that needs them. It only adds to FOLDER what
`evaluate` and `inspect` would, so it may run while a study does.
"""

import argparse
import json
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import capsbench
from capsbench.console import counted, say
from capsbench.errors import UserError, unknown
from capsbench.files import make_writable_folder, write_atomically
from capsbench.migration import migrated
from capsbench.records.archive import portable
from capsbench.records.folders import PUBLISHED_DIR, RunFolder, read_document
from capsbench.records.packs import PACKS, read_packs
from capsbench.records.plans import Plan, merged, save_plan
from capsbench.records.results import Results, read_results
from capsbench.records.schema import ProbeResult, Record, parse
from capsbench.report.folder import INSPECTED
from capsbench.report.table import slug
from capsbench.settings.presets import option_departures
from capsbench.verdicts.studies import EXPLORATORY

ATTACKS, EPSILONS = ["fgsm", "pgd", "vote-attack"], [0, 0.01, 0.03, 0.1]
ATTACKED = {("standard", "fashion-mnist")}  # presets and data sets, as in the next lines
PICTURED = {("standard", "mnist"), ("small", "multimnist")}
EXPLORED = {*PICTURED, ("standard", "parts"), ("small", "parts"), ("small", "fashion-mnist")}
CURVES, DIGITS = {"history", "loss_curve", "router_curves"}, 5

Fields = dict[str, Any]  # a record as it was stored: one that went through `Record` would gain and lose fields


def collect(results_dir: Path, published: Path) -> None:
    """A published record or declaration is never replaced. A run only gains probes, and a plan its runs' ids."""
    trained, before = read_whole(results_dir), read_whole(published)
    if not trained.records and not trained.plans:
        raise UserError(f"There are no runs or plans in {results_dir}.")
    runs, needed = packed_runs(published), needed_by(trained.plans, trained)
    standing, count = {record.run_id: record.weights_sha256 for record in before.records}, len(runs)
    for record in (record for record in trained.records if record.is_final):
        folder = trained.folders[record.run_id]
        is_wanted = folder.record.exists() or record.run_id in needed  # a pack there may hold withdrawn runs
        if is_wanted and standing.get(record.run_id, record.weights_sha256) == record.weights_sha256:
            if record.status == "done" and not record.settings.is_tuning and folder.weights.exists():
                use_weights(folder, record, RunFolder(published / record.run_id))
            runs[record.run_id] = with_probes(runs.get(record.run_id) or stored(folder), folder)

    plans = [parse(Plan, portable("plans/", plan.as_json().encode()), results_dir) for plan in trained.plans]
    write_packs(runs, [*before.plans, *plans], published)
    for plan in plans:
        save_plan(plan, published)
    say(f"Added {counted(len(runs) - count, 'run')}. {published} holds {len(runs):,}.")


def withdraw(name: str, published: Path) -> None:
    """Its plans, and those of its runs that no other plan needs. `name` is as the report gives it."""
    results = read_whole(published)
    names = {design: name_of(plan) for design, plan in merged(results.plans).items()}
    if name not in names.values():
        raise unknown("study", name, set(names.values()))
    plans = {path: read_document(Plan, path) for path in published.glob("plans/*.json")}
    own = {path: plans.pop(path) for path in list(plans) if names[plans[path].design] == name}
    gone = needed_by(own.values(), results) - needed_by(plans.values(), results)
    for path in own:
        path.unlink()
    for folder in filter(Path.exists, (published / run_id for run_id in gone)):
        shutil.rmtree(folder)
    kept = {run_id: run for run_id, run in packed_runs(published).items() if run_id not in gone}
    write_packs(kept, list(plans.values()), published)
    left = ", ".join(sorted(set(map(name_of, merged(list(plans.values())).values()))))
    say(f"Withdrew {name}, and {counted(len(gone), 'run')}. The studies are now: {left}.")


def read_whole(results_dir: Path) -> Results:
    """What cannot be read would be missing from the packs that are written."""
    results = read_results(results_dir)
    if results.problems:
        raise UserError(f"Nothing was changed. {results.problems[0]}")
    return results


def name_of(plan: Plan) -> str:
    return str(plan.name) if plan.has_comparisons else EXPLORATORY


def needed_by(plans: Iterable[Plan], results: Results) -> set[str]:
    return {record.run_id for plan in plans for record in results.runs_of(plan.with_ids(results.index))}


def packed_runs(results_dir: Path) -> dict[str, Fields]:
    return {run_id: json.loads(line.text) for run_id, line in read_packs(results_dir).items()}


def stored(folder: RunFolder) -> Fields:
    text = folder.record.read_bytes() if folder.record.exists() else read_packs(folder.path.parent)[folder.path.name][0]
    fields = without_nulls(json.loads(text := portable(folder.record.name, text)), parse(Record, text, folder.path))
    return {"run_id": fields["run_id"]} | {key: rounded(own) if key in CURVES else own for key, own in fields.items()}


def without_nulls(value: Any, parsed: object) -> Any:
    """A field whose default is null reads the same without it. They are a tenth of a record."""
    if isinstance(parsed, BaseModel):
        idle = {name for name, field in type(parsed).model_fields.items() if field.default is None}
        kept = {key: own for key, own in value.items() if own is not None or key not in idle}
        return {key: without_nulls(own, getattr(parsed, key, None)) for key, own in kept.items()}
    return [without_nulls(*pair) for pair in zip(value, parsed, strict=True)] if isinstance(parsed, list) else value


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: rounded(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(rounded, value))
    return float(f"{value:.{DIGITS}g}") if isinstance(value, float) else value


def with_probes(run: Fields, folder: RunFolder) -> Fields:
    files = sorted(folder.path.glob("probes/*.json"))
    found = run.get("probes", []) + [json.loads(file.read_bytes()) for file in files]
    own = {ProbeResult(**probe).key: probe for probe in found if probe["weights_sha256"] == run.get("weights_sha256")}
    return run | {"probes": list(own.values())} if own else run


def write_packs(runs: dict[str, Fields], plans: list[Plan], published: Path) -> None:
    """A pack for each study. A run that several share lies with the oldest, so that a new study moves no line."""
    results = Results([Record(**migrated(deepcopy(run))) for run in runs.values()], plans=plans)
    homes: dict[str, str] = {}
    for plan in (plan for plan in results.studies if plan.has_comparisons):
        homes = dict.fromkeys(needed_by([plan], results), slug(name_of(plan))) | homes
    packs: defaultdict[Path, str] = defaultdict(str)
    for run_id, run in sorted(runs.items()):
        pack = published / PACKS / f"{homes.get(run_id, EXPLORATORY)}.jsonl"
        packs[pack] += json.dumps(run, separators=(",", ":")) + "\n"
    make_writable_folder(published / PACKS)
    for pack, text in packs.items():
        write_atomically(pack, text.encode())
    for pack in set(published.glob(f"{PACKS}/*.jsonl")) - packs.keys():
        pack.unlink()


def use_weights(folder: RunFolder, record: Record, to: RunFolder) -> None:
    settings = record.settings
    if (kind := (settings.preset, settings.dataset)) in ATTACKED:
        capsbench.evaluate(folder.path, ATTACKS, strengths=EPSILONS, mlflow=False)
    if not is_shown(record) or to.couplings.exists() or not folder.couplings.exists():
        return
    make_writable_folder(to.path)
    if kind in PICTURED and settings.router == "dynamic" and settings.has_decoder:
        capsbench.inspect(folder.path, out=folder.path / "inspect")
        make_writable_folder(to.path / "inspect")
        for name in INSPECTED:
            shutil.copy(folder.path / f"inspect/{name}.png", to.path / "inspect")
    shutil.copy(folder.couplings, to.couplings)


def is_shown(record: Record) -> bool:
    """In the routing explorer: the first seed of each built-in router as it comes, on a few data sets."""
    s = record.settings
    varied = option_departures(s, record.router_options).keys() & {"iterations", "shared_weights"}
    is_plain = s.has_router and not (s.router_source or varied) and s.capsule_layers == 1
    return is_plain and s.seed == 0 and ((s.preset, s.dataset) in EXPLORED or bool(s.scenes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("folder", nargs="?", type=Path)
    choice.add_argument("--withdraw", metavar="STUDY")
    given = parser.parse_args()
    try:
        collect(given.folder, PUBLISHED_DIR) if given.folder else withdraw(given.withdraw, PUBLISHED_DIR)
    except UserError as error:
        sys.exit(str(error))

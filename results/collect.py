"""Takes a study's plan and finished runs from the folder where they were trained into results/published.

    python results/collect.py FOLDER

Weights are not published, so this first measures and draws all that needs them. It may run while the study does.
"""

import shutil
import sys
from pathlib import Path

import capsbench
from capsbench.records import archive
from capsbench.records.folders import PUBLISHED_DIR, RunFolder, read_runs
from capsbench.records.plans import Plan, read_plans
from capsbench.records.schema import Document, ProbeResult, Record

ATTACKS, EPSILONS = ["fgsm", "pgd", "vote-attack"], [0, 0.01, 0.03, 0.1]
ATTACKED = {("standard", "fashion-mnist")}  # presets and data sets, as in the next line
PICTURED = {("standard", "mnist"), ("small", "multimnist")}


def collect(results_dir: Path) -> None:
    runs = {folder: record for folder, record in read_runs(results_dir)[0].items() if record.is_final}
    for folder, record in runs.items():
        if record.status == "done" and not record.settings.is_tuning and folder.weights.exists():
            use_weights(folder, record)

    def is_ready(document: Document) -> bool:
        if isinstance(document, Plan):
            return document.study is not None and document.study.name not in declared
        return isinstance(document, ProbeResult) or getattr(document, "run_id", None) in ready

    declared = {plan.study.name for plan in read_plans(PUBLISHED_DIR)[0] if plan.study}
    ready = {record.run_id for record in runs.values()}  # a run that has ended since waits for the next time
    archive.copy(results_dir, PUBLISHED_DIR, is_ready, replace=False)


def use_weights(folder: RunFolder, record: Record) -> None:
    settings, published = record.settings, RunFolder(PUBLISHED_DIR / record.run_id)
    if (settings.preset, settings.dataset) in ATTACKED:
        capsbench.evaluate(folder.path, ATTACKS, strengths=EPSILONS, mlflow=False)
    is_built_in = settings.has_router and not settings.router_source  # another router may have no couplings to show
    if settings.seed or not is_built_in or published.record.exists():
        return
    capsbench.explore([folder.path], folder.path.parent, folder.path / "explorer.html")
    published.path.mkdir(exist_ok=True)
    for file in filter(Path.exists, (folder.couplings, folder.picture)):
        shutil.copy(file, published.path)
    if (settings.preset, settings.dataset) in PICTURED and settings.router == "dynamic" and settings.has_decoder:
        capsbench.inspect(folder.path, out=published.path / "inspect")


if __name__ == "__main__":
    collect(Path(sys.argv[1]))

"""Probes of finished runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from capsbench.console import progress_bar, quietly, say
from capsbench.data.catalog import forget_own_data
from capsbench.errors import NotApplicable, UserError, describe
from capsbench.extensions.finding import Extension, find
from capsbench.extensions.loading import load_class
from capsbench.model.networks import place
from capsbench.probes.probe import Probe
from capsbench.probes.results import Point, probe_version
from capsbench.records.folders import DEFAULT_RESULTS_DIR, NO_RUNS, RunFolder, find_run, read_runs
from capsbench.records.frame import probes_frame
from capsbench.records.schema import ProbeResult, Record
from capsbench.runs.classes import from_class
from capsbench.runs.environment import environment
from capsbench.runs.prepare import prepare
from capsbench.runs.resolve import own_settings
from capsbench.runs.trained import TrainedModel
from capsbench.settings.names import BASELINE
from capsbench.settings.resources import data_folder
from capsbench.tracking.mirror import Mirror
from capsbench.training.device import configured, find_device
from capsbench.training.evaluation import Evaluator

if TYPE_CHECKING:
    from pandas import DataFrame

DEFAULT_PROBES = ("fgsm", "pgd", "vote-attack", "noise", "blur", "occlusion", "contrast")
IMAGES = 1000

Run = tuple[RunFolder, Record]


def evaluate(
    runs: Any = None,
    probes: Any = None,
    *,
    strengths: Sequence[float] | None = None,
    images: int = IMAGES,
    source: str | Path = BASELINE,
    results_dir: str | Path = DEFAULT_RESULTS_DIR,
    data_dir: str | Path | None = None,
    dataset: Path | None = None,
    device: object = None,
    mlflow: bool = True,
    force: bool = False,
    trust_source: bool = False,
    quiet: bool = False,
) -> "DataFrame":
    """Probe finished runs on a fixed sample of test images: a row for each run, probe and strength.

    `runs` is an id, a folder or a record, or several; by default all that are done. A probe is a name, a .py file
    or a class. Results are stored beside each record, and are not measured again unless `force`. `source` is
    the run that `transfer` attacks; or a router, for its run at the next seed.
    """
    if not isinstance(images, int) or images < 1:
        raise UserError(f"images cannot be {images!r}: give a whole number from 1.")
    results_dir, found = Path(results_dir).expanduser(), find_device(device)
    extensions = [_probe(given, strengths) for given in _listed(probes or DEFAULT_PROBES)]
    prober = _Prober(results_dir, data_folder(data_dir), dataset, found, trust_source, images, str(source))
    chosen = _finished(runs, results_dir)
    mirror = Mirror(results_dir, is_on=mlflow)
    wanted = []
    forget_own_data()
    with quietly(quiet), configured(found), mirror, progress_bar() as bar:
        for folder, record in bar.track(chosen, description="Probing"):
            for extension in extensions:
                try:
                    wanted.append((record, prober.measure((folder, record), extension, strengths, force)))
                except NotApplicable as reason:
                    say(f"{record.title} is left out of {extension.name}: {reason}.")
            mirror.follow(folder, record.model_copy(update={"probes": folder.read_probes(record)[0]}))
    if not wanted:
        raise UserError("No probe applies to these runs.")
    return probes_frame(wanted)


@dataclass
class _Prober:
    """What all the measurements of one call share."""

    results_dir: Path
    data_dir: Path
    moved_data: Path | None
    device: torch.device
    trust_source: bool
    images: int
    source: str

    def measure(self, run: Run, extension: Extension, strengths: Sequence[float] | None, force: bool) -> ProbeResult:
        """The points that were asked for. All that were ever measured are stored."""
        (folder, record), kind = run, load_class(extension, Probe)
        if record.settings.input == "capsules" and not getattr(kind, "takes_capsules", False):
            raise NotApplicable("it is for images")
        source, origin = self._source_for(record) if kind.needs_source else (None, "")
        splits = prepare(own_settings(record, self.trust_source, self.moved_data), self.data_dir)
        probe = kind(self._evaluator(run), splits.test.sample(self.images), source and self._evaluator(source).network)
        result = ProbeResult(
            probe=f"{extension.label}{origin}",
            unit=kind.unit,
            images=len(probe.scenes.labels),
            weights_sha256=str(record.weights_sha256),
            source_run=source and source[1].run_id,
            probe_source=extension.source,
            code=probe_version(),
            environment=environment(self.device),
        )
        stored = [old for old in folder.read_probes(record)[0] if old.key == result.key]
        points = {
            point.strength: point for old in stored if old.source_run == result.source_run for point in old.points
        }
        if not (asked := sorted(set(strengths or probe.default_strengths()))):
            raise NotApplicable("it has nothing to measure")
        for strength in (strength for strength in asked if force or strength not in points):
            try:
                points[strength] = Point(strength=strength, measures=probe(strength))
            except UserError:
                raise
            except Exception as error:
                raise UserError(f"The {extension.title} fails on {record.title}: {describe(error)}") from error
            folder.write_probe(result.model_copy(update={"points": [points[key] for key in sorted(points)]}))
        return result.model_copy(update={"points": [points[strength] for strength in asked]})

    def _evaluator(self, run: Run) -> Evaluator:
        network = TrainedModel(*run, self.trust_source).network
        return Evaluator(place(network, self.device).requires_grad_(False), self.device)

    def _source_for(self, record: Record) -> tuple[Run, str]:
        """Runs of one seed start from the same convolutions, which would flatter the transfer."""
        done = _finished(None, self.results_dir)
        named = [run for run in done if self.source in (run[1].settings.method, run[1].settings.method_extension.name)]
        if not named and (Path(self.source).exists() or self.source != BASELINE):
            run = find_run(self.source, self.results_dir)
            theirs, ours = run[1].data, record.data
            if not (theirs and ours and (theirs.image, theirs.classes) == (ours.image, ours.classes)):
                raise UserError(f"The runs {run[1].run_id} and {record.run_id} differ in their images or classes.")
            return run, f" from {run[1].run_id}"
        own = record.settings
        alike = [run for run in named if _setup(run[1]) == _setup(record) and run[1].settings.seed != own.seed]
        if not alike:
            raise NotApplicable(f"{self.source} has no run like it at another seed. Name one with --source")
        nearest = min(alike, key=lambda run: (run[1].settings.seed < own.seed, run[1].settings.seed, run[1].run_id))
        return nearest, f" from {nearest[1].settings.method}"


def _setup(record: Record) -> dict[str, Any]:
    """All but the router, and what may have been tuned for it."""
    method = {"model", "router", "router_source", "router_fingerprint", "options", "lr", "loss"}
    places = {"dataset", "data_path", "router_path", "paths", "sources"}
    return record.settings.model_dump(exclude={"seed", *method, *places})


def _probe(given: Any, strengths: Sequence[float] | None) -> Extension:
    extension = find("probe", str(given)) if isinstance(given, str | Path) else from_class("probe", given, Probe)
    least, most = load_class(extension, Probe).limits
    if outside := [strength for strength in strengths or () if not least <= strength <= most]:
        raise UserError(f"The {extension.title} takes strengths from {least:g} to {most:g}, not {outside[0]:g}.")
    return extension


def _finished(runs: Any, results_dir: Path) -> list[Run]:
    if runs is not None:
        references = _listed(runs["run_id"] if hasattr(runs, "columns") else runs)
        return [find_run(getattr(run, "run_id", run), results_dir) for run in references]
    found = read_runs(results_dir)[0].items()
    if done := [(f, r) for f, r in found if r.status == "done" and not r.settings.is_tuning and f.weights.exists()]:
        return done
    raise UserError(f"No run in {results_dir} is done and has its weights." if found else NO_RUNS.format(results_dir))


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | Path | type | Record) else list(given)

"""Training a record again, and setting the new run against it."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from capsbench.api.train import watched
from capsbench.errors import UserError
from capsbench.records.folders import DEFAULT_RESULTS_DIR, RunFolder, find_run
from capsbench.records.schema import Record
from capsbench.runs.prepare import prepare
from capsbench.runs.resolve import own_settings, with_present_code
from capsbench.runs.runtime import Runtime
from capsbench.settings.resources import data_folder
from capsbench.stop import Stopped
from capsbench.training.device import available_devices, configured, find_device


class Reproduction(BaseModel):
    run_id: str
    identical_weights: bool
    status: tuple[str, str]  # each pair is (recorded, now)
    test_accuracy: tuple[float | None, float | None]
    differences: dict[str, tuple[str | None, str | None]]

    def wording(self) -> str:
        then, now = self.test_accuracy
        if then is None or now is None:
            lines = [f"The recorded run is {self.status[0]}, and the new one {self.status[1]}."]
        elif self.identical_weights:
            lines = [f"The weights are identical. Test accuracy: {now:.2%}."]
        else:
            lines = [f"The weights differ. Test accuracy: {then:.2%} then, {now:.2%} now ({100 * (now - then):+.2f})."]
        lines.append("The environment differs:" if self.differences else "The environment is the same.")
        return "\n".join(lines + [f"  {name}: {old} then, {new} now" for name, (old, new) in self.differences.items()])


def reproduce(
    run: str | Path,
    results_dir: str | Path = DEFAULT_RESULTS_DIR,
    *,
    data_dir: str | Path | None = None,
    dataset: Path | None = None,
    device: object = None,
    keep: Path | None = None,
    trust_source: bool = False,
) -> Reproduction:
    """Train a record again from its own settings, and compare. The record is left as it is."""
    original = find_run(run, Path(results_dir), or_published=True)[1]
    settings = with_present_code(own_settings(original, trust_source, dataset))
    if not original.is_final or original.environment is None:
        raise UserError(f"The run {original.run_id} has not finished, so there is nothing to compare with.")
    if keep and RunFolder(keep / settings.run_id).record.exists():
        raise UserError(f"{keep} already holds this run. Give --keep another folder.")
    hardware, execution = original.environment.hardware, original.execution
    found = find_device(hardware.device if device is None and hardware.device in available_devices() else device)
    threads = min(hardware.threads, os.cpu_count() or 1)  # they order the sums
    with configured(found, execution.deterministic, threads), TemporaryDirectory() as scratch:
        runtime = Runtime(
            keep or Path(scratch),
            data_folder(data_dir),
            str(found),
            deterministic=execution.deterministic,
            compile=execution.compiled,
            kernels=tuple(execution.kernels) if hardware.device == "cpu" else None,
        )
        prepare(settings, runtime.data_dir)
        try:
            return _compared(original, watched(settings, runtime))
        except Stopped as stopped:
            stopped.advice = stopped.advice if keep else "Nothing is kept without --keep."
            raise


def _compared(original: Record, again: Record) -> Reproduction:
    then, now = _circumstances(original), _circumstances(again)
    return Reproduction(
        run_id=original.run_id,
        identical_weights=original.weights_sha256 is not None and original.weights_sha256 == again.weights_sha256,
        status=(original.status, again.status),
        test_accuracy=(_accuracy(original), _accuracy(again)),
        differences={name: (then.get(name), now.get(name)) for name in then | now if then.get(name) != now.get(name)},
    )


def _accuracy(record: Record) -> float | None:
    return record.metrics.test_accuracy if record.metrics else None


def _circumstances(record: Record) -> dict[str, str]:
    groups = record.environment.model_dump(exclude={"hardware": {"shared"}}) if record.environment else {}
    groups["execution"] = record.execution.model_dump(exclude={"resumed_at_steps"})
    groups["execution"]["kernels"] = record.execution.kernels or ["torch"]  # no kernel of ours is PyTorch too
    groups["run"] = {"router": record.settings.method, "protocol_version": record.settings.protocol_version}
    return {f"{group}.{name}": str(value) for group, values in groups.items() for name, value in values.items()}

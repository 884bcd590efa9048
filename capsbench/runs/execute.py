"""Training one run in its folder: once, under a lock, and from its checkpoint if it has one."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import torch
from filelock import Timeout

from capsbench.console import say
from capsbench.errors import UserError, describe
from capsbench.extensions.fingerprint import source_hash
from capsbench.files import CannotWrite, make_writable_folder
from capsbench.kernels.backends import cpu_backend, notice_if_not_built, noting_backends
from capsbench.kernels.guard import has_bf16
from capsbench.records.folders import RunFolder
from capsbench.records.schema import FORMAT_VERSION, Data, Execution, Record
from capsbench.runs.environment import environment
from capsbench.runs.finish import finish
from capsbench.runs.prepare import prepare
from capsbench.runs.resolve import all_options
from capsbench.runs.tensors import load_checkpoint, save_checkpoint
from capsbench.settings.definition import Settings
from capsbench.stop import Stop, Stopped
from capsbench.training.device import configured, find_device
from capsbench.training.loop import NotFinite, Training, task_of
from capsbench.training.memory import explaining_memory

COMPILE_FROM_STEPS = 100_000  # on CUDA, shorter runs gain less than compiling costs
PUBLISH_SECONDS = 2


@dataclass(frozen=True)
class Runtime:
    """Where and how runs are carried out. None of this is part of a run's name."""

    results_dir: Path
    data_dir: Path
    device: str | None = None
    deterministic: bool = False
    compile: bool | None = None
    shared_device: bool = False
    checkpoint_seconds: float = 30
    kernels: tuple[str, ...] | None = None  # a record's, to train on its CPU back end and not on the fastest

    def folder(self, settings: Settings) -> RunFolder:
        return RunFolder(self.results_dir / settings.run_id)


class Busy(Exception):
    """Another process is training this run."""


def execute(
    settings: Settings,
    runtime: Runtime,
    stop: Stop,
    observe: Callable[[Record], None] = lambda record: None,
    force: bool = False,
) -> Record:
    """Returns the final record. A failure is recorded and raised; so is `Stopped`, after a checkpoint."""
    folder = runtime.folder(settings)
    make_writable_folder(folder.path)
    try:
        lock = folder.lock().acquire(timeout=1)  # `status` may hold it for an instant
    except Timeout as error:
        raise Busy from error
    with lock:
        folder.take_draft()
        folder.set_aside_damage()
        if folder.record.exists() and not force and (final := folder.read()):
            if not folder.has_damaged_weights(final):
                return final
            say(f"The weights of {final.run_id} are damaged, so it is trained again. Its record stands until then.")
        for draft in folder.path.glob(".*.part"):  # left by a killed process
            draft.unlink()
        record, state = (None if force else load_checkpoint(folder)) or (new_record(settings), None)
        record.format_version = FORMAT_VERSION
        record.settings = settings  # the same but for its paths, which may have moved since the checkpoint
        try:
            with configured(find_device(runtime.device), runtime.deterministic):
                _train(record, state, folder, runtime, stop, observe)
            record.status = "done"
        except NotFinite as error:
            record.status, record.error = "diverged", str(error)
        except Exception as error:
            record_failure(folder, record, describe(error))
            raise
        record.finished = datetime.now(UTC)
        with _naming_the_remedy():
            folder.new_draft().write(record)
            folder.take_draft()
        return record


def new_record(settings: Settings) -> Record:
    return Record(
        run_id=settings.run_id,
        status="running",
        settings=settings,
        router_options=all_options(settings),
        router_sha256=settings.router_source and source_hash(settings.router_source),
        started=datetime.now(UTC),
    )


def record_failure(folder: RunFolder, record: Record, cause: str) -> None:
    record.status, record.error = "failed", cause
    with suppress(UserError):  # the disk may be what failed
        folder.write(record)


def _train(
    record: Record,
    state: dict[str, torch.Tensor] | None,
    folder: RunFolder,
    runtime: Runtime,
    stop: Stop,
    observe: Callable[[Record], None],
) -> None:
    settings, device = record.settings, find_device(runtime.device)
    if settings.precision == "bf16" and device.type != "cpu" and not has_bf16(device):
        raise UserError(f"The device {device} has no bf16. Use --precision float32.")
    splits = prepare(settings, runtime.data_dir)
    task, images = task_of(splits), len(splits.train.labels)
    record.data = Data(
        image=task.image,
        classes=list(splits.dataset.classes),
        uncropped=splits.uncropped,
        objects=splits.dataset.objects,
        train_images=images,
        test_copies=splits.dataset.origin.copies,
        pixel_scale=splits.dataset.origin.scale,
        origins=dict(splits.dataset.origin.splits),
    )
    earlier, record.environment = record.environment, environment(device, runtime.shared_device)
    if earlier and earlier.hardware != record.environment.hardware:  # its speed is then no one device's
        record.environment.hardware.shared = True

    kernels = record.execution.kernels if earlier and earlier.hardware.device == "cpu" else runtime.kernels
    with (
        explaining_memory(settings, task, min(settings.batch_size, images), device),
        cpu_backend(kernels) as backend,
        noting_backends() as used,
    ):
        if device.type == "cpu" and settings.has_router and (settings.path, settings.precision) == ("tuned", "float32"):
            notice_if_not_built()
            used.add(backend)
        training = Training(settings, splits, device, record, stop.check)
        pays = device.type == "cuda" and settings.path == "tuned" and record.total_steps >= COMPILE_FROM_STEPS
        peak_memory = training.step.warm_up(pays if runtime.compile is None else runtime.compile)
        if state:
            training.restore(state)
        record.execution = Execution(
            kernels=sorted({*record.execution.kernels, *used}),
            cuda_graph=training.step.graphed,
            compiled=training.step.compiled,
            deterministic=torch.are_deterministic_algorithms_enabled() or device.type == "cpu",
            resumed_at_steps=record.execution.resumed_at_steps + ([record.step] if state else []),
        )
        folder.write(record)
        try:
            with _naming_the_remedy():
                _advance_to_end(training, record, folder, runtime, stop, observe)
                with suppress(CannotWrite):  # the weights are smaller, and may yet fit
                    save_checkpoint(folder, record, training.state())  # no fault from here on loses the training
                finish(training, record, folder.new_draft(), peak_memory)
            record.execution.kernels = sorted({*record.execution.kernels, *used})
        except Stopped:
            save_checkpoint(folder, record, training.state())
            folder.write(record)
            raise


@contextmanager
def _naming_the_remedy() -> Iterator[None]:
    try:
        yield
    except (CannotWrite, OSError) as error:
        remedy = "Make room or mend the folder; the same command then goes on from the last checkpoint."
        raise UserError(f"{describe(error)} {remedy}") from error


def _advance_to_end(
    training: Training,
    record: Record,
    folder: RunFolder,
    runtime: Runtime,
    stop: Stop,
    observe: Callable[[Record], None],
) -> None:
    saved, published = time.monotonic(), -math.inf
    while not training.finished:
        stop.check()
        training.advance(min(1.0, runtime.checkpoint_seconds))
        if time.monotonic() - saved >= runtime.checkpoint_seconds:
            save_checkpoint(folder, record, training.state())
            saved = time.monotonic()
        if time.monotonic() - published >= PUBLISH_SECONDS:
            folder.write(record)
            published = time.monotonic()
        observe(record)

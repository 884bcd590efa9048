"""One run, from its settings to its record: once, under a lock, and from its checkpoint if it has one."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import torch
from filelock import Timeout
from torch import Tensor

from capsbench.console import say
from capsbench.data.splits import Splits
from capsbench.errors import UserError, describe
from capsbench.extensions.fingerprint import source_hash
from capsbench.files import CannotWrite, make_writable_folder, remove_drafts
from capsbench.kernels.backends import Backend, cpu_backend, notice_if_not_built
from capsbench.kernels.guard import has_bf16
from capsbench.migration import FORMAT_VERSION
from capsbench.records.folders import RunFolder
from capsbench.records.schema import Data, Execution, Record
from capsbench.runs.environment import environment
from capsbench.runs.prepare import encode_ahead, prepare
from capsbench.runs.pretrained import start_from, use_features
from capsbench.runs.resolve import all_options
from capsbench.runs.runtime import Runtime
from capsbench.runs.scoring import score
from capsbench.runs.tensors import load_checkpoint, save_checkpoint
from capsbench.settings.definition import Settings
from capsbench.stop import Stop, Stopped
from capsbench.training.contention import Contention
from capsbench.training.device import configured, find_device
from capsbench.training.loop import NotFinite, Training, task_of
from capsbench.training.memory import explaining_memory

COMPILE_FROM_STEPS = 100_000  # on CUDA, shorter runs gain less than compiling costs
PUBLISH_SECONDS = 2

Observer = Callable[[Record], None]
State = dict[str, Tensor]


class Busy(Exception):
    """Another process is training this run."""


def run(
    settings: Settings, runtime: Runtime, stop: Stop, observe: Observer = lambda record: None, force: bool = False
) -> Record:
    """Returns the final record. A failure is recorded and raised; so is `Stopped`, after a checkpoint."""
    folder = runtime.folder(settings)
    with _locked(folder):
        if not force and (earlier := _standing_record(folder)):
            return earlier
        record, state = (None if force else load_checkpoint(folder)) or (new_record(settings), None)
        record.format_version, record.settings = FORMAT_VERSION, settings  # its paths may have moved since

        try:
            _carry_out(record, state, runtime, stop, observe)
            record.status = "done"
        except NotFinite as error:
            record.status, record.error = "diverged", str(error)
        except Exception as error:
            record_failure(folder, record, describe(error))
            raise

        record.finished = datetime.now(UTC)
        try:
            folder.new_draft().write(record)
            folder.take_draft()
        except (CannotWrite, OSError) as error:
            raise _with_remedy(error) from error
        return record


def _carry_out(record: Record, state: State | None, runtime: Runtime, stop: Stop, observe: Observer) -> None:
    """Data, network, training and scores, in that order. `state` is the checkpoint's."""
    settings, folder, device = record.settings, runtime.folder(record.settings), find_device(runtime.device)
    was_on_cpu = record.environment and record.environment.hardware.device == "cpu"
    kernels = record.execution.kernels if was_on_cpu else runtime.kernels

    with configured(device, runtime.deterministic):
        splits = prepare(settings, runtime.data_dir)
        _describe(record, splits, device, runtime.shared_device)

        batch = min(settings.batch_size, len(splits.train.labels))
        with explaining_memory(settings, task_of(splits), batch, device), cpu_backend(kernels) as backend:
            training = Training(settings, splits, device, record, stop.check)
            if features := encode_ahead(settings, runtime.data_dir, device, stop):
                use_features(training.network, features)
            if settings.start_from and not state:
                start_from(training.network, settings)
            peak_memory = _warm_up(training, state, record, runtime.compile, backend)
            folder.write(record)
            try:
                _train(training, record, folder, runtime.checkpoint_seconds, stop, observe)
                score(training, record, folder.new_draft(), peak_memory)
            except Stopped:
                save_checkpoint(folder, record, training.state())
                folder.write(record)
                raise
            except (CannotWrite, OSError) as error:
                raise _with_remedy(error) from error
            record.execution.kernels = sorted({*record.execution.kernels, *backend.used})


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


@contextmanager
def _locked(folder: RunFolder) -> Iterator[None]:
    """And tidied of what a killed process left."""
    make_writable_folder(folder.path)
    try:
        lock = folder.lock().acquire(timeout=1)  # `status` may hold it for an instant
    except Timeout as error:
        raise Busy from error
    with lock:
        folder.take_draft()
        folder.set_aside_damage()
        remove_drafts(folder.path)
        yield


def _standing_record(folder: RunFolder) -> Record | None:
    record = folder.read() if folder.record.exists() else None
    if record and folder.has_damaged_weights(record):
        say(f"The weights of {record.run_id} are damaged, so it is trained again. Its record stands until then.")
        return None
    return record


def _describe(record: Record, splits: Splits, device: torch.device, is_shared: bool) -> None:
    """The run's data and environment."""
    if record.settings.precision == "bf16" and device.type != "cpu" and not has_bf16(device):
        raise UserError(f"The device {device} has no bf16. Use --precision float32.")
    dataset = splits.dataset
    record.data = Data(
        image=task_of(splits).image,
        classes=list(dataset.classes),
        uncropped=splits.uncropped,
        objects=max(dataset.objects, dataset.train.labels[0].numel()),
        train_images=len(splits.train.labels),
        test_copies=dataset.origin.copies,
        pixel_scale=dataset.origin.scale,
        origins=dict(dataset.origin.splits),
    )
    earlier, record.environment = record.environment, environment(device, is_shared)
    if earlier and earlier.hardware != record.environment.hardware:  # it was shared, or was another device
        record.environment.hardware.shared = True


def _warm_up(
    training: Training, state: State | None, record: Record, compile: bool | None, backend: Backend
) -> int | None:
    """Builds the step, takes up the checkpoint, and notes how the step runs. Returns its peak memory."""
    settings, device, step = record.settings, training.device, training.step
    if device.type == "cpu" and settings.has_router and (settings.path, settings.precision) == ("tuned", "float32"):
        notice_if_not_built()
        backend.used.add(backend.name)
    pays = device.type == "cuda" and settings.path == "tuned" and record.total_steps >= COMPILE_FROM_STEPS
    peak_memory = step.warm_up(pays if compile is None else compile)
    if state:
        training.restore(state)
    record.execution = Execution(
        kernels=sorted({*record.execution.kernels, *backend.used}),
        cuda_graph=step.graphed,
        compiled=step.compiled,
        deterministic=torch.are_deterministic_algorithms_enabled() or device.type == "cpu",
        resumed_at_steps=record.execution.resumed_at_steps + ([record.step] if state else []),
    )
    return peak_memory


def _train(
    training: Training, record: Record, folder: RunFolder, checkpoint_seconds: float, stop: Stop, observe: Observer
) -> None:
    assert record.environment
    hardware, contention = record.environment.hardware, Contention(training.device)
    saved, published, was_shared = time.monotonic(), -math.inf, hardware.shared
    while not training.finished:
        stop.check()
        training.advance(min(1.0, checkpoint_seconds))
        hardware.shared = was_shared or contention.is_felt()
        if time.monotonic() - saved >= checkpoint_seconds:
            save_checkpoint(folder, record, training.state())
            saved = time.monotonic()
        if time.monotonic() - published >= PUBLISH_SECONDS:
            folder.write(record)
            published = time.monotonic()
        observe(record)
    with suppress(CannotWrite):  # the weights are smaller, and may yet fit
        save_checkpoint(folder, record, training.state())  # no fault from here on loses the training


def _with_remedy(error: Exception) -> UserError:
    remedy = "Make room or mend the folder; the same command then goes on from the last checkpoint."
    return UserError(f"{describe(error)} {remedy}")

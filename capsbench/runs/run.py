"""One run, from its settings to its record: once, under a lock, and from its checkpoint if it has one."""

import base64
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import numpy as np
import torch
from filelock import Timeout
from PIL import Image
from torch import Tensor

from capsbench.console import say
from capsbench.data.dataset import Split
from capsbench.data.images import as_rgb
from capsbench.data.scenes import overlay, to_pixels
from capsbench.data.splits import Splits
from capsbench.errors import UserError, describe
from capsbench.extensions.fingerprint import source_hash
from capsbench.files import CannotWrite, make_writable_folder, remove_drafts, replacing, write_atomically
from capsbench.kernels.backends import cpu_backend, notice_if_not_built
from capsbench.kernels.guard import has_bf16
from capsbench.model.flops import measure_flops
from capsbench.model.networks import count_parameters
from capsbench.probes.assignment import score_assignment
from capsbench.probes.evidence import gather_evidence
from capsbench.probes.routes import EXAMPLES, routed_examples
from capsbench.records.folders import RunFolder
from capsbench.records.schema import FORMAT_VERSION, Couplings, Data, Execution, Metrics, Record
from capsbench.runs.environment import environment
from capsbench.runs.prepare import prepare
from capsbench.runs.resolve import all_options
from capsbench.runs.runtime import Runtime
from capsbench.runs.tensors import load_checkpoint, save_checkpoint, save_tensors
from capsbench.settings.definition import Settings
from capsbench.stop import Stop, Stopped
from capsbench.training.device import configured, find_device
from capsbench.training.evaluation import Evaluator
from capsbench.training.loop import NotFinite, Training, task_of
from capsbench.training.memory import explaining_memory

COMPILE_FROM_STEPS = 100_000  # on CUDA, shorter runs gain less than compiling costs
PUBLISH_SECONDS = 2

Observer = Callable[[Record], None]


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

        with (
            _recording_the_outcome(folder, record),
            configured(device := find_device(runtime.device), runtime.deterministic),
        ):
            splits = prepare(settings, runtime.data_dir)
            was_on_cpu = record.environment and record.environment.hardware.device == "cpu"
            kernels = record.execution.kernels if was_on_cpu else runtime.kernels
            _describe(record, splits, device, runtime.shared_device)

            batch = min(settings.batch_size, len(splits.train.labels))
            with explaining_memory(settings, task_of(splits), batch, device), cpu_backend(kernels) as (backend, used):
                training = Training(settings, splits, device, record, stop.check)
                peak_memory = _warm_up(training, state, record, runtime.compile, backend, used)
                folder.write(record)
                with _saving_if_stopped(folder, record, training):
                    _train(training, record, folder, runtime.checkpoint_seconds, stop, observe)
                    _score(training, record, folder.new_draft(), peak_memory)
                record.execution.kernels = sorted({*record.execution.kernels, *used})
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


def store_couplings(folder: RunFolder, record: Record, evaluator: Evaluator, splits: Splits) -> None:
    """For the explorer, on a few test images."""
    few, truth = splits.test.sample(EXAMPLES), splits.dataset.truth
    wholes = truth and Split(truth.wholes, truth.wholes).sample(len(splits.test.labels)).sample(EXAMPLES).images
    with evaluator.evaluating():
        images = overlay(to_pixels(few.images)).to(evaluator.device)
        examples = routed_examples(evaluator.network, images, few.labels.shape[1], few.labels, wholes)
    if examples:
        couplings = Couplings(weights_sha256=str(record.weights_sha256), examples=examples)
        write_atomically(folder.couplings, couplings.model_dump_json().encode())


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


@contextmanager
def _recording_the_outcome(folder: RunFolder, record: Record) -> Iterator[None]:
    try:
        yield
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
    if earlier and earlier.hardware != record.environment.hardware:  # its speed is then no one device's
        record.environment.hardware.shared = True


def _warm_up(
    training: Training,
    state: dict[str, Tensor] | None,
    record: Record,
    compile: bool | None,
    backend: str,
    used: set[str],
) -> int | None:
    """Builds the step, takes up the checkpoint, and notes how the step runs. Returns its peak memory."""
    settings, device, step = record.settings, training.device, training.step
    if device.type == "cpu" and settings.has_router and (settings.path, settings.precision) == ("tuned", "float32"):
        notice_if_not_built()
        used.add(backend)
    pays = device.type == "cuda" and settings.path == "tuned" and record.total_steps >= COMPILE_FROM_STEPS
    peak_memory = step.warm_up(pays if compile is None else compile)
    if state:
        training.restore(state)
    record.execution = Execution(
        kernels=sorted({*record.execution.kernels, *used}),
        cuda_graph=step.graphed,
        compiled=step.compiled,
        deterministic=torch.are_deterministic_algorithms_enabled() or device.type == "cpu",
        resumed_at_steps=record.execution.resumed_at_steps + ([record.step] if state else []),
    )
    return peak_memory


def _train(
    training: Training, record: Record, folder: RunFolder, checkpoint_seconds: float, stop: Stop, observe: Observer
) -> None:
    saved, published = time.monotonic(), -math.inf
    while not training.finished:
        stop.check()
        training.advance(min(1.0, checkpoint_seconds))
        if time.monotonic() - saved >= checkpoint_seconds:
            save_checkpoint(folder, record, training.state())
            saved = time.monotonic()
        if time.monotonic() - published >= PUBLISH_SECONDS:
            folder.write(record)
            published = time.monotonic()
        observe(record)
    with suppress(CannotWrite):  # the weights are smaller, and may yet fit
        save_checkpoint(folder, record, training.state())  # no fault from here on loses the training


def _score(training: Training, record: Record, folder: RunFolder, peak_memory: int | None) -> None:
    """Measures the trained network, and writes its weights, its predictions, a picture and some couplings."""
    evaluator, splits = training.evaluator, training.splits
    test = evaluator.score(splits.test, reconstruct=True)
    if not (test.presence.isfinite().all() and math.isfinite(test.reconstruction_mse or 0)):
        raise NotFinite("The trained network's outputs are not finite.")
    validation = evaluator.score(splits.validation) if splits.validation else None
    metrics = Metrics(
        test_accuracy=test.accuracy,
        balanced_accuracy=test.balanced_accuracy,
        commonest_prediction=test.commonest_prediction,
        validation_accuracy=record.history[-1].validation_accuracy,
        validation_balanced_accuracy=validation.balanced_accuracy if validation else None,
        validation_commonest_prediction=validation.commonest_prediction if validation else None,
        familiar_accuracy=evaluator.score(splits.familiar).accuracy if splits.dataset.unfamiliar else None,
        reconstruction_mse=test.reconstruction_mse,
        train_images_per_second=record.step * training.schedule.batch / record.train_seconds,
        inference_images_per_second=evaluator.images_per_second(splits.test),
        peak_memory_bytes=peak_memory,
        parameters=count_parameters(training.network),
        flops=measure_flops(record.settings, task_of(splits)),
    )
    record.evidence = gather_evidence(evaluator, splits.familiar)  # first: a stop here must leave no metrics
    record.metrics = metrics
    if truth := splits.dataset.truth:
        record.evidence.assignment = score_assignment(evaluator, splits.test, truth, len(test.counts))
    assert record.data
    record.data.test_images, record.data.test_counts = len(test.labels), test.counts.tolist()
    # Distorted or overlapped copies of one digit are not independent trials.
    record.data.independent_test_images = min(len(test.labels), len(splits.dataset.test.labels))

    record.weights_sha256 = save_tensors(folder.weights, training.network.state_dict())
    save_tensors(folder.predictions, {"label": test.labels, "prediction": test.guesses, "presence": test.presence})
    if not record.settings.is_tuning:
        record.right = base64.b64encode(np.packbits(test.right.numpy()).tobytes()).decode()
        store_couplings(folder, record, evaluator, splits)
    images, drawn = evaluator.reconstruct(splits.test.sample(12))
    if drawn is not None:
        with replacing(folder.picture) as file:
            _sheet(torch.cat([images[:, None], drawn], dim=1)).save(file, "PNG")


def _sheet(columns: Tensor) -> Image.Image:
    """[N, rows, C, H, W] as one picture, three times enlarged."""
    framed = torch.nn.functional.pad(as_rgb(columns), (1, 1, 1, 1), value=1)
    pixels = framed.permute(1, 3, 0, 4, 2).flatten(2, 3).flatten(0, 1).mul(255).round().byte()
    return Image.fromarray(pixels.repeat_interleave(3, 0).repeat_interleave(3, 1).numpy())


@contextmanager
def _saving_if_stopped(folder: RunFolder, record: Record, training: Training) -> Iterator[None]:
    try:
        with _naming_the_remedy():
            yield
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

"""Measuring a run's trained network, and storing what it gives."""

import base64
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from capsbench.console import say
from capsbench.data.dataset import Split
from capsbench.data.images import as_rgb
from capsbench.data.scenes import overlay, to_pixels
from capsbench.data.splits import Splits
from capsbench.errors import describe
from capsbench.files import CannotWrite, replacing, write_atomically
from capsbench.model.flops import measure_flops
from capsbench.model.networks import count_parameters
from capsbench.probes.assignment import score_assignment
from capsbench.probes.evidence import gather_evidence
from capsbench.probes.routes import EXAMPLES, routed_examples
from capsbench.records.folders import RunFolder
from capsbench.records.schema import Couplings, Metrics, Record
from capsbench.runs.tensors import save_tensors
from capsbench.training.evaluation import Evaluator
from capsbench.training.loop import NotFinite, Training, task_of

T = TypeVar("T")


def score(training: Training, record: Record, folder: RunFolder, peak_memory: int | None) -> None:
    """Measures the trained network, and writes its weights, its predictions, a picture and some couplings."""
    evaluator, splits, is_trial = training.evaluator, training.splits, record.settings.is_tuning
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
        flops=_measured("FLOPs", measure_flops, record.settings, task_of(splits)),
    )
    record.evidence = _measured("evidence", gather_evidence, evaluator, splits.familiar, not record.settings.is_frozen)
    record.metrics = metrics  # only now, since a stop before must leave none
    if (truth := splits.dataset.truth) and record.evidence and (splits.test.is_capsules or not is_trial):
        scored = evaluator, splits.test, truth, len(test.counts)
        record.evidence.assignment = _measured("assignment", score_assignment, *scored)
    assert record.data
    record.data.test_images, record.data.test_counts = len(test.labels), test.counts.tolist()
    # Distorted or overlapped copies of one digit are not independent trials.
    record.data.independent_test_images = min(len(test.labels), len(splits.dataset.test.labels))

    record.weights_sha256 = save_tensors(folder.weights, training.network.state_dict())
    save_tensors(folder.predictions, {"label": test.labels, "prediction": test.guesses, "presence": test.presence})
    if not is_trial:
        record.right = base64.b64encode(np.packbits(test.right.numpy()).tobytes()).decode()
        _measured("couplings", store_couplings, folder, record, evaluator, splits)
    images, drawn = evaluator.reconstruct(splits.test.sample(12))
    if drawn is not None:
        with replacing(folder.picture) as file:
            _sheet(torch.cat([images[:, None], drawn], dim=1)).save(file, "PNG")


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


def _measured(name: str, measure: Callable[..., T], *arguments: object) -> T | None:
    """Nothing that is only measured may cost a run its result."""
    try:
        return measure(*arguments)
    except (CannotWrite, OSError):
        raise
    except Exception as error:
        say(f"The run could not measure its {name}: {describe(error)}")
        return None


def _sheet(columns: Tensor) -> Image.Image:
    """[N, rows, C, H, W] as one picture, three times enlarged."""
    framed = torch.nn.functional.pad(as_rgb(columns), (1, 1, 1, 1), value=1)
    pixels = framed.permute(1, 3, 0, 4, 2).flatten(2, 3).flatten(0, 1).mul(255).round().byte()
    return Image.fromarray(pixels.repeat_interleave(3, 0).repeat_interleave(3, 1).numpy())

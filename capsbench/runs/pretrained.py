"""What a run takes from earlier training: a pretrained backbone with its stored features, or another run's weights."""

from collections.abc import Callable
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from rich.progress import TaskID
from torch import nn

from capsbench.console import listed, progress_bar, say
from capsbench.data.dataset import Dataset
from capsbench.errors import UserError
from capsbench.model.encoders import load_encoder
from capsbench.model.features import Features
from capsbench.records.folders import find_model
from capsbench.runs.tensors import load_weights
from capsbench.settings.definition import Settings

START = "start_from"
_features = WeakKeyDictionary[Dataset, dict[object, Features]]()


def with_weights(settings: Settings, results_dir: Path) -> Settings:
    """With the hashes of the weights that it starts from, which are part of its id."""
    if settings.is_pretrained:
        sha256 = load_encoder(settings.backbone, settings.backbone_size).sha256
        settings = settings.model_copy(update={"backbone_sha256": sha256})
    if settings.start_from:
        folder, record = find_model(settings.start_from, results_dir)
        load_weights(folder, record)
        paths = settings.paths | {START: str(folder.path.resolve())}
        settings = settings.model_copy(
            update={START: record.run_id, "start_sha256": record.weights_sha256, "paths": paths}
        )
    return settings


def start_from(network: nn.Module, settings: Settings) -> None:
    """Each tensor that the earlier network has under the same name and shape."""
    folder, record = find_model(settings.paths[START], Path())
    if record.weights_sha256 != settings.start_sha256:
        raise UserError(f"The run {record.run_id} has been trained again, so this one can no longer start from it.")
    own = network.state_dict()
    taken = {name: x for name, x in load_weights(folder, record).items() if name in own and own[name].shape == x.shape}
    fresh = [name for name, _ in network.named_parameters() if name not in taken]
    if not any(own[name].dim() > 1 for name, _ in network.named_parameters() if name in taken):
        raise UserError(f"The run {record.run_id} has another network: none of its weights fit this one.")
    network.load_state_dict(taken, strict=False)
    if fresh:
        say(f"The run {record.run_id} has no weights that fit {listed(fresh)}, so those start afresh.")


def stored_features(
    settings: Settings, dataset: Dataset, data_dir: Path, device: torch.device, check_stop: Callable[[], None]
) -> Features:
    """Of the images that a run sees unchanged. It encodes those that the data folder lacks."""
    is_augmented = bool(settings.shift or settings.flip or settings.jitter)
    key, known = (settings.backbone, settings.backbone_size, is_augmented, data_dir), _features.setdefault(dataset, {})
    if key not in known:
        features = Features(load_encoder(settings.backbone, settings.backbone_size), data_dir)
        parts = {
            "training": None if is_augmented else dataset.train,
            "validation": dataset.validation,
            "test": dataset.test,
        }
        with progress_bar() as bar:
            for name, part in parts.items() if not (dataset.canvas or settings.crop) else ():
                task = bar.add_task(f"Encoding the {name} images", visible=False)

                def watch(done: int, total: int, task: TaskID = task) -> None:
                    check_stop()
                    if not done:
                        say(f"Encoding {total:,} images with {settings.backbone}, once, into {features.folder}.")
                    bar.update(task, completed=done, total=total, visible=True)

                if part and len(part.labels):
                    features.add(part.images, device, watch)
        known[key] = features
    return known[key]


def use_features(network: nn.Module, features: Features) -> None:
    for layer in network.modules():
        if "features" in vars(layer):
            vars(layer)["features"] = features

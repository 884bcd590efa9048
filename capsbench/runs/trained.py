"""A finished run as a model, with its preprocessing."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from capsbench.console import counted, say
from capsbench.data.images import as_tensor, read_image
from capsbench.data.pixels import notice_clipping
from capsbench.data.scenes import to_pixels
from capsbench.model.networks import Task, build_network
from capsbench.records.folders import DEFAULT_RESULTS_DIR, RunFolder, find_run
from capsbench.records.schema import Record
from capsbench.routing.router import Capsules
from capsbench.runs.resolve import own_settings
from capsbench.runs.tensors import load_weights
from capsbench.training.device import one_at_a_time

FORMAT_1_SCALE = (0, 65535)  # such a run read 16-bit images by their container


class Prediction(NamedTuple):
    labels: list[str]  # the most present class; two for a model of overlapping digits
    presence: dict[str, float]


class TrainedModel(nn.Module):
    """Takes images [B, C, H, W] in [0, 1], such as `preprocess` gives, and returns `.pose` and `.presence`."""

    def __init__(self, folder: RunFolder, record: Record, trust_source: bool) -> None:
        super().__init__()
        weights = load_weights(folder, record)
        assert record.data
        self.record, self.data, self.classes = record, record.data, record.data.classes
        with one_at_a_time:
            self.network = build_network(own_settings(record, trust_source), Task(self.data.image, len(self.classes)))
        self.network.float().load_state_dict(weights)
        self.eval()

    def forward(self, images: Tensor) -> Capsules:
        return self.network(images)

    def preprocess(self, files: Iterable[str | Path]) -> Tensor:
        """Image files, read as the training images were."""
        colours, height, width = self.data.image
        full = self.data.uncropped or (height, width)
        top, left = (full[0] - height) // 2, (full[1] - width) // 2
        scale = self.data.pixel_scale or (FORMAT_1_SCALE if self.record.format_version == 1 else None)
        pictures = [read_image(Path(file), *full, scale) for file in files]
        if (deep := [picture.extent for picture in pictures if picture.extent]) and scale:
            notice_clipping(deep, scale)
        elif deep:
            say(f"The model was trained on 8 bits, so each of {counted(len(deep), 'deep image')} is scaled by itself.")
        images = torch.stack([as_tensor(picture.image, colours) for picture in pictures])
        return to_pixels(images[:, top : top + height, left : left + width]).to(next(self.parameters()).device)

    @torch.no_grad()
    def predict(self, files: Iterable[str | Path]) -> list[Prediction]:
        rows = torch.cat([self(batch).presence for batch in self.preprocess(files).split(128)]).tolist()
        presences = [dict(zip(self.classes, row, strict=True)) for row in rows]
        return [Prediction(sorted(p, key=p.__getitem__, reverse=True)[: self.data.objects], p) for p in presences]


def load(run: str | Path, results_dir: str | Path = DEFAULT_RESULTS_DIR, *, trust_source: bool = False) -> TrainedModel:
    """The model of a run, given by its id or its folder: on the CPU, in float32 and in evaluation mode."""
    return TrainedModel(*find_run(run, Path(results_dir)), trust_source)

"""A finished run as a model, with its preprocessing."""

import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from capsbench.console import counted, say
from capsbench.data.arrays import as_bytes
from capsbench.data.images import as_tensor, read_bands, read_image
from capsbench.data.pixels import notice_clipping
from capsbench.data.scenes import to_pixels
from capsbench.errors import UserError
from capsbench.kernels.backends import needs_plain_operators
from capsbench.model.networks import Task, build_network
from capsbench.probes.routes import watch_routes
from capsbench.records.folders import RunFolder
from capsbench.records.schema import Record
from capsbench.routing.router import Capsules
from capsbench.runs.exporting import exportable
from capsbench.runs.resolve import own_settings
from capsbench.runs.tensors import load_weights
from capsbench.training.device import one_at_a_time
from capsbench.training.evaluation import predicted

SLACK = 0.35  # beyond [0, 1], for a caller's own noise or attack


class Prediction(NamedTuple):
    labels: list[str]  # the most present class; two for a model of overlapping digits
    presence: dict[str, float]


class TrainedModel(nn.Module):
    """Takes images [B, C, H, W] in [0, 1], such as `preprocess` gives, and returns `.pose` and `.presence`.

    A model of capsules takes [B, I, K].
    """

    def __init__(self, folder: RunFolder, record: Record, trust_source: bool) -> None:
        super().__init__()
        weights = load_weights(folder, record)
        assert record.data
        self.record, self.data, self.classes = record, record.data, record.data.classes
        self.takes_capsules = record.settings.input == "capsules"
        with one_at_a_time:
            self.network = build_network(own_settings(record, trust_source), Task(self.data.image, len(self.classes)))
        self.network.float().load_state_dict(weights)
        self.eval()

    def forward(self, images: Tensor) -> Capsules:
        """The poses [B, J, D] and presences [B, J] of the classes."""
        if not needs_plain_operators() and not torch.compiler.is_compiling():
            self._notice_range(images)
        try:
            return exportable(self.network(images))
        except (UserError, RuntimeError) as error:
            wanted = list(self.data.image[1:] if self.takes_capsules else self.data.image)
            if list(images.shape[1:]) == wanted:
                raise
            advice = "" if self.takes_capsules else " model.preprocess resizes images."
            raise UserError(
                f"The model takes {['batch', *wanted]}, not {list(images.shape)}.{advice}".replace("'", "")
            ) from error

    def preprocess(self, files: Iterable[Any]) -> Tensor:
        """A batch, made as the training images were, from files, Pillow images, arrays or tensors.

        An array is [H, W], [H, W, C] or [C, H, W]: bytes, or floats in [0, 1]. A model of capsules takes [I, K].
        """
        device = next(self.parameters()).device
        given = [files] if isinstance(files, str | Path | Image.Image) else files
        if isinstance(given, Tensor | np.ndarray):
            if given.ndim <= 2 and self.data.image[:2] == (1, 1) and not self.takes_capsules:
                given = given.reshape(-1, 1, given.shape[-1])  # signals
            elif self._is_one(given.shape):
                given = [given]
        if not (given := list(given)):
            raise UserError("There is no image to read.")
        if self.takes_capsules:
            if any(isinstance(scene, str | Path | Image.Image) for scene in given):
                raise UserError(f"This model takes arrays of capsules {list(self.data.image[1:])}, and no images.")
            return torch.stack([torch.as_tensor(scene) for scene in given]).to(device, torch.float32)

        colours, height, width = self.data.image
        full = self.data.uncropped or (height, width)
        top, left = (full[0] - height) // 2, (full[1] - width) // 2
        scale = self.data.pixel_scale or self.data.deep_scale
        if colours not in (1, 3) and (bands := self._bands(given, colours)):
            images = torch.cat([as_bytes(own[None], scale or _own_scale(own), full) for own in bands])
            return to_pixels(images[:, top : top + height, left : left + width]).to(device)
        pictures = [read_image(self._readable(file), *full, scale) for file in given]
        if (deep := [picture.extent for picture in pictures if picture.extent]) and scale:
            notice_clipping(deep, scale)
        elif deep:
            say(f"The model was trained on 8 bits, so each of {counted(len(deep), 'deep image')} is scaled by itself.")
        images = torch.stack([as_tensor(picture.image, colours) for picture in pictures])
        return to_pixels(images[:, top : top + height, left : left + width]).to(device)

    @torch.no_grad()
    def predict(self, files: Iterable[Any]) -> list[Prediction]:
        """The classes of whatever `preprocess` takes."""
        rows = presences_of(self, self.preprocess(files)).tolist()
        presences = [dict(zip(self.classes, row, strict=True)) for row in rows]
        return [Prediction(sorted(p, key=p.__getitem__, reverse=True)[: self.data.objects], p) for p in presences]

    def couplings(self, images: Tensor) -> Tensor:
        """Those of the last router, at each pass: [passes, B, I, J]."""
        self(images[:1])  # for its checks
        if not (routes := watch_routes(self.network, images)):
            raise UserError("This network has no router, or its router does not show its couplings.")
        return routes.couplings.to(images.device)

    def reconstruct(self, images: Tensor, labels: Tensor | Sequence[int] | None = None) -> Tensor:
        """What the decoder draws from the predicted class, or from `labels` [B]: [B, C, H, W].

        With several labels for an image, as overlapping digits have, it is [B, objects, C, H, W].
        """
        if not self.network.decoder:
            raise UserError("This network was trained without a decoder.")
        pose, presence = self(images)
        chosen = predicted(presence, self.data.objects).squeeze(1) if labels is None else torch.as_tensor(labels)
        if chosen.shape[:1] != (len(images),) or chosen.min() < 0 or chosen.max() >= len(self.classes):
            raise UserError(
                f"Give a label from 0 to {len(self.classes) - 1} for each of {counted(len(images), 'image')}."
            )
        drawn = self.network.decoder(pose, chosen.to(pose.device).reshape(len(images), -1))
        return drawn if chosen.dim() > 1 else drawn[:, 0]

    def _is_one(self, shape: Sequence[int]) -> bool:
        """And not a batch. For a model of grey images, three axes may be either."""
        colours, *size = self.data.image
        if len(shape) != 3 or self.takes_capsules:
            return len(shape) == 2
        if colours == 1 and tuple(shape[1:]) in (tuple(size), self.data.uncropped):
            return False
        if colours == 1 and shape[0] == 3 and shape[2] not in (1, 3):
            raise UserError(
                f"An array of {list(shape)} may be three grey images or one in colour. Give a list of images."
            )
        return bool({shape[0], shape[2]} & {1, 3, colours})

    def _bands(self, given: Sequence[Any], colours: int) -> list[np.ndarray]:
        """[H, W, colours] for each. None for ordinary pictures, which both eyes of a stereo pair may see."""
        found = [read_bands(Path(own)) if isinstance(own, str | Path) else np.asarray(own) for own in given]
        arrays = [
            np.moveaxis(own, 0, 2) if own.shape[2] != colours else own
            for own in found
            if own is not None and own.ndim == 3
        ]
        if [own.shape[2] for own in arrays] == [colours] * len(given):
            return arrays
        if colours > 2:
            raise UserError(f"This model takes {colours} channels. Give it arrays or TIFF files that have as many.")
        return []

    def _readable(self, given: Any) -> Path | Image.Image | np.ndarray:
        if isinstance(given, str | Path | Image.Image):
            return given if isinstance(given, Image.Image) else Path(given)
        array = np.asarray(given.detach().cpu() if isinstance(given, Tensor) else given)
        if array.ndim not in (2, 3) or array.dtype.kind not in "biuf":
            raise UserError(f"An image is a file, a Pillow image, or an array with 2 or 3 axes; not {given!r:.60}.")
        array = np.moveaxis(array, 0, 2) if array.ndim == 3 and array.shape[0] < array.shape[2] > 4 else array
        if self.data.pixel_scale or array.dtype == np.uint8:
            return array
        full = 1 if array.dtype.kind in "bf" else 255
        self._notice_range(torch.from_numpy(array / full))
        return (array * (255 / full)).round().clip(0, 255).astype(np.uint8)

    def _notice_range(self, images: Tensor) -> None:
        if images.numel() and not (self.takes_capsules or images.is_meta):
            least, most = images.detach().amin().item(), images.detach().amax().item()
            if least < -SLACK or most > 1 + SLACK:
                message = "The model takes pixels in [0, 1], and normalises them itself. These lie well outside that."
                warnings.warn(message, stacklevel=4)


@torch.no_grad()
def presences_of(model: TrainedModel, images: Tensor) -> Tensor:
    return torch.cat([model(batch).presence for batch in images.split(128)])


def _own_scale(pixels: np.ndarray) -> tuple[float, float]:
    return (0, 1) if pixels.dtype.kind == "f" and pixels.max() <= 1 else (0, 255)

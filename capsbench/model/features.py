"""A frozen encoder's tokens, computed once and kept on disk. An image finds its own by its pixels.

So training, scoring and probes hand over images as they always do, and one that was never stored is simply encoded.
"""

import hashlib
import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from capsbench.data.scenes import to_pixels
from capsbench.files import CannotWrite, make_writable_folder
from capsbench.kernels.backends import needs_plain_operators
from capsbench.model.encoders import Encoder

IMAGES_AT_ONCE = 32
Watch = Callable[[int, int], None]  # is told how many images are done, of how many; and may raise, to stop


class Features:
    def __init__(self, encoder: Encoder, data_dir: Path) -> None:
        self.encoder, self.folder = encoder, data_dir / "features" / f"{encoder.sha256[:16]}-{encoder.side}"
        self.places: dict[bytes, tuple[np.memmap, int]] = {}

    def add(self, images: Tensor, device: torch.device, watch: Watch) -> None:
        """`images` are uint8 [N, H, W, C]."""
        keys = _keys(images)
        name = hashlib.sha256(b"".join([str(tuple(images.shape)).encode(), *keys])).hexdigest()[:16]
        file, shape = self.folder / f"{name}.float16", (len(images), *self.encoder.shape)
        while not (file.exists() and file.stat().st_size == 2 * math.prod(shape)):
            make_writable_folder(self.folder)
            with suppress(Timeout), FileLock(file.with_suffix(".lock"), timeout=1):
                self._encode(images, file, device, watch)
            watch(self._rows_in(file), len(images))  # while another process encodes
        stored = np.memmap(file, np.float16, "r", shape=shape)
        self.places |= {key: (stored, row) for row, key in enumerate(keys)}

    def of(self, images: Tensor) -> Tensor | None:
        """The tokens of images [B, C, H, W] in [0, 1], if all of them are stored and no gradient is wanted."""
        if images.requires_grad or needs_plain_operators():
            return None
        pixels = (images * 255).round().byte().movedim(1, 3)
        places = [place for key in _keys(pixels.cpu()) if (place := self.places.get(key))]
        if not places or len(places) < len(images) or not torch.equal(to_pixels(pixels), images):
            return None
        return torch.from_numpy(np.stack([stored[row] for stored, row in places])).to(images.device)

    def _rows_in(self, file: Path) -> int:
        return file.stat().st_size // (2 * math.prod(self.encoder.shape)) if file.exists() else 0

    @torch.no_grad()
    def _encode(self, images: Tensor, file: Path, device: torch.device, watch: Watch) -> None:
        """On from the last whole batch, so that each image has the same company however often this is stopped."""
        if (rows := self._rows_in(file)) == len(images):
            return
        start = rows - rows % IMAGES_AT_ONCE if rows < len(images) else 0
        try:
            with file.open("ab") as out:
                out.truncate(start * 2 * math.prod(self.encoder.shape))
                for first in range(start, len(images), IMAGES_AT_ONCE):
                    watch(first, len(images))
                    batch = to_pixels(images[first : first + IMAGES_AT_ONCE].to(device))
                    out.write(self.encoder.to(device)(batch).half().cpu().numpy().tobytes())
                    out.flush()
                os.fsync(out.fileno())
        except OSError as error:
            raise CannotWrite(f"Cannot write the features to {file}: {error.strerror}.") from error


def _keys(images: Tensor) -> list[bytes]:
    return [hashlib.sha256(image).digest() for image in images.contiguous().numpy()]

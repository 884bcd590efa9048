"""Reading users' images, in the same way for training and for prediction."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from capsbench.data.pixels import Range, extent, scale_for, to_levels
from capsbench.errors import UserError

ORIENTATION = 0x0112  # an EXIF tag


class Picture(NamedTuple):
    image: Image.Image  # upright, as RGB, with transparency on white, and resized
    size: tuple[int, int]  # its height and width before that
    content: bytes  # a hash of its pixels, equal for copies
    extent: Range | None  # of its values, if it has more than 8 bits


def read_image(path: Path | Image.Image | np.ndarray, height: int, width: int, scale: Range | None = None) -> Picture:
    """An image of more than 8 bits is put on `scale`, or else on one of its own."""
    try:
        image, deep = _decode(path) if isinstance(path, Path) else _taken(path)
        values = None if deep is None else extent(deep[..., : 3 if deep.shape[2] > 2 else 1], f"The image {path}")
        if deep is not None and values:
            image = _as_bytes(deep, scale or scale_for([values]), image)
        assert image
        image = ImageOps.exif_transpose(image)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except UserError:
        raise
    except (OSError, SyntaxError, ValueError, RuntimeError, IndexError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, too large, or no image"
        raise UserError(f"Cannot read the image {path}: {cause}.") from error
    content = hashlib.sha256(f"{image.size}{values}".encode() + image.tobytes()).digest()
    return Picture(image.resize((width, height), Image.Resampling.BILINEAR), image.size[::-1], content, values)


def as_tensor(image: Image.Image, colours: int = 3) -> Tensor:
    """uint8 [H, W, colours]. Each eye of a stereo pair sees the same."""
    pixels = torch.from_numpy(np.atleast_3d(np.array(image if colours == 3 else image.convert("L"))))
    return pixels.expand(-1, -1, colours)


def as_rgb(images: Tensor) -> Tensor:
    """[..., C, H, W] to [..., 3, H, W], to be shown. Of a stereo pair, that is the left eye."""
    return images if images.shape[-3] == 3 else images[..., :1, :, :].repeat_interleave(3, dim=-3)


def _decode(path: Path) -> tuple[Image.Image | None, np.ndarray | None]:
    """Pillow's image, and [H, W, C] if it is deep. Pillow would keep only the high byte of deep colour."""
    try:
        with Image.open(path) as image:
            is_deep_colour = image.format in ("PNG", "TIFF") and any(";16" in str(tile.args) for tile in image.tile)
            image.load()
            if image.mode.startswith(("I", "F")) and image.format != "TIFF":
                return image.copy(), np.asarray(image)[..., None]
            if not (is_deep_colour or image.mode.startswith(("I", "F"))):
                return image.copy(), None
            known: Image.Image | None = image
    except UnidentifiedImageError:
        if path.suffix.lower() not in (".tif", ".tiff"):
            raise
        known = None

    from imagecodecs import png_decode, tiff_decode

    deep = np.atleast_3d((png_decode if known and known.format == "PNG" else tiff_decode)(path.read_bytes()))
    return known, np.moveaxis(deep, 0, 2) if deep.shape[2] > 4 else deep  # a TIFF may hold its channels apart


def _taken(given: Image.Image | np.ndarray) -> tuple[Image.Image | None, np.ndarray | None]:
    """As `_decode`, for an image in memory."""
    if isinstance(given, Image.Image):
        return given, np.asarray(given)[..., None] if given.mode.startswith(("I", "F")) else None
    pixels = np.atleast_3d(given)
    return (
        (Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels), None)
        if given.dtype == np.uint8
        else (None, pixels)
    )


def _as_bytes(deep: np.ndarray, scale: Range, original: Image.Image | None) -> Image.Image:
    levels = to_levels(deep, scale)
    if deep.shape[2] in (2, 4):
        levels[..., -1] = to_levels(deep[..., -1], (0, np.iinfo(deep.dtype).max if deep.dtype.kind in "iu" else 1))
    image = Image.fromarray(
        levels.round().astype(np.uint8).squeeze(2) if deep.shape[2] == 1 else levels.round().astype(np.uint8)
    )
    if original and ORIENTATION in (exif := original.getexif()):
        image.getexif()[ORIENTATION] = exif[ORIENTATION]
    return image

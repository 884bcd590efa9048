"""Reading users' images, in the same way for training and for prediction."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from capsbench.console import progress_bar
from capsbench.data.pixels import Range, extent, notice_clipping, scale_for, to_levels
from capsbench.errors import UserError
from capsbench.limits import require_memory

DEFAULT_SIDE = 32
LIGHT = 224  # a level
ORIENTATION = 0x0112  # an EXIF tag


class Picture(NamedTuple):
    image: Image.Image  # upright, as RGB, opaque, and resized
    size: tuple[int, int]  # its height and width before that
    content: bytes  # a hash of its pixels, equal for copies
    extent: Range | None  # of its values, if it has more than 8 bits


def read_image(
    path: Path | BytesIO | Image.Image | np.ndarray, height: int, width: int, scale: Range | None = None
) -> Picture:
    """An image of more than 8 bits is put on `scale`, or else on one of its own."""
    try:
        image, deep = _decode(path) if isinstance(path, Path | BytesIO) else _taken(path)
        values = None if deep is None else extent(deep[..., : 3 if deep.shape[2] > 2 else 1], f"The image {path}")
        if deep is not None and values:
            image = _as_bytes(deep, scale or scale_for([values]), image)
        assert image
        image = ImageOps.exif_transpose(image)
        image = _opaque(image.convert("RGBA"))
    except UserError:
        raise
    except (OSError, SyntaxError, ValueError, RuntimeError, IndexError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, too large, or no image"
        raise UserError(
            f"Cannot read {f'the image {path}' if isinstance(path, Path) else 'an image'}: {cause}."
        ) from error
    content = hashlib.sha256(f"{image.size}{values}".encode() + image.tobytes()).digest()
    return Picture(image.resize((width, height), Image.Resampling.BILINEAR), image.size[::-1], content, values)


class Stack:
    """Many images, read to one size."""

    def __init__(self, sources: Sequence[Any], size: tuple[int, int], what: object) -> None:
        require_memory(what, 3 * len(sources) * size[0] * size[1], "Use a smaller --image-size, or fewer images.")
        self.sources, self.size = sources, size
        self.rgb = np.empty((len(sources), *size, 3), np.uint8)
        self.contents: list[bytes] = []
        self.own_sizes: set[tuple[int, int]] = set()
        self.deep: dict[int, Range] = {}
        with progress_bar() as bar:
            for row, source in enumerate(bar.track(sources, description="Reading images")):
                image, own_size, content, values = read_image(source, *size)
                self.rgb[row] = np.asarray(image)
                self.contents.append(content)
                self.own_sizes.add(own_size)
                if values:
                    self.deep[row] = values

    def put_on_one_scale(self, training: Iterable[int]) -> Range | None:
        """Deep images are read again, as their scale is known only once the training images are."""
        if not self.deep:
            return None
        scale = scale_for([self.deep[row] for row in training if row in self.deep] or self.deep.values())
        notice_clipping(self.deep.values(), scale)
        with progress_bar() as bar:
            for row in bar.track(self.deep, description="Scaling images"):
                self.rgb[row] = np.asarray(read_image(self.sources[row], *self.size, scale).image)
        return scale

    def grey_if_all_are(self) -> np.ndarray:
        return self.rgb[..., :1] if (self.rgb == self.rgb[..., :1]).all() else self.rgb


def stack_pictures(splits: Sequence[Sequence[Any]], side: int | None) -> list[np.ndarray]:
    """Pillow images, files or their bytes, as [N, H, W, C] for each split. If they differ in size, they are resized."""
    pictures = [picture for own in splits for picture in own]
    ends = np.cumsum([len(own) for own in splits])[:-1]
    kinds = {(own.size, own.mode) if isinstance(own, Image.Image) else None for own in pictures}
    is_plain = len(kinds) == 1 and getattr(pictures[0], "mode", "") in ("L", "RGB", "I", "I;16", "F")
    if is_plain and pictures[0].size == ((side, side) if side else pictures[0].size):
        return np.split(np.stack(pictures), ends)
    own_size = read_image(pictures[0], 1, 1).size
    size = own_size if not side and max(own_size) <= 2 * DEFAULT_SIDE else (side or DEFAULT_SIDE,) * 2
    stack = Stack(pictures, size, "The data")
    if not side and size == own_size != (DEFAULT_SIDE,) * 2 and len(stack.own_sizes) > 1:
        return stack_pictures(splits, DEFAULT_SIDE)
    stack.put_on_one_scale(range(len(splits[0])))
    return np.split(stack.rgb if getattr(pictures[0], "mode", "") == "RGB" else stack.grey_if_all_are(), ends)


def read_bands(path: Path) -> np.ndarray | None:
    """[H, W, C], for a TIFF file of more than four channels."""
    if path.suffix.lower() in (".tif", ".tiff"):
        from imagecodecs import tiff_decode

        with suppress(RuntimeError, ValueError, IndexError, OSError):  # `read_image` names the fault
            if (bands := tiff_decode(path.read_bytes())).ndim == 3 and min(bands.shape) > 4:
                return np.moveaxis(bands, 0, 2) if bands.shape[0] < bands.shape[2] else bands
    return None


def as_tensor(image: Image.Image, colours: int) -> Tensor:
    """uint8 [H, W, colours]. Each eye of a stereo pair sees the same."""
    pixels = torch.from_numpy(np.atleast_3d(np.array(image if colours == 3 else image.convert("L"))))
    return pixels.expand(-1, -1, colours)


def as_rgb(images: Tensor) -> Tensor:
    """[..., C, H, W] to [..., 3, H, W], to be shown. With other than three channels, that is the first."""
    return images if images.shape[-3] == 3 else images[..., :1, :, :].repeat_interleave(3, dim=-3)


def _opaque(image: Image.Image) -> Image.Image:
    """On white; but on black if all its ink is so light that white would hide it."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if image.getchannel("A").getextrema()[0] == 255 or np.asarray(on_white).min() < LIGHT:
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("RGB")


def _decode(path: Path | BytesIO) -> tuple[Image.Image | None, np.ndarray | None]:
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
        if isinstance(path, BytesIO) or path.suffix.lower() not in (".tif", ".tiff"):
            raise
        known = None

    from imagecodecs import png_decode, tiff_decode

    content = path.getvalue() if isinstance(path, BytesIO) else path.read_bytes()
    deep = np.atleast_3d((png_decode if known and known.format == "PNG" else tiff_decode)(content))
    return known, np.moveaxis(deep, 0, 2) if deep.shape[2] > 4 else deep  # a TIFF may hold its channels apart


def _taken(given: Image.Image | np.ndarray) -> tuple[Image.Image | None, np.ndarray | None]:
    """As `_decode`, for an image in memory."""
    if isinstance(given, Image.Image):
        return given, np.asarray(given)[..., None] if given.mode.startswith(("I", "F")) else None
    pixels = np.atleast_3d(given)
    return (_from_bytes(pixels), None) if given.dtype == np.uint8 else (None, pixels)


def _from_bytes(pixels: np.ndarray) -> Image.Image:
    """Of uint8 [H, W, C]."""
    return Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)


def _as_bytes(deep: np.ndarray, scale: Range, original: Image.Image | None) -> Image.Image:
    levels = to_levels(deep, scale)
    if deep.shape[2] in (2, 4):
        levels[..., -1] = to_levels(deep[..., -1], (0, np.iinfo(deep.dtype).max if deep.dtype.kind in "iu" else 1))
    image = _from_bytes(levels.round().astype(np.uint8))
    if original and ORIENTATION in (exif := original.getexif()):
        image.getexif()[ORIENTATION] = exif[ORIENTATION]
    return image

"""The primary convolution in C, by Winograd's minimal filtering in tiles of up to 8x8 outputs.

Along an axis, the even and the odd taps are filters of 5 and 4 taps, for which m outputs take m + 4 and m + 3 products.
The two phases share their points, so their products are summed before they are interpolated.

The stem, a 9x9 convolution and ReLU of the images, is filtered in the same way down the columns, and directly along
the rows. Its operands are small, so PyTorch evaluates them.
"""

import ctypes
import math
from ctypes import c_int64, c_void_p
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from capsbench.kernels.backends import library
from capsbench.kernels.native import threads_for
from capsbench.kernels.winograd import minimal_filtering

# For each size of tile, the points that magnify rounding least. With them go their negatives, infinity and zero.
POINTS = {2: (0.6, 1.43), 4: (0.46, 0.95, 1.93), 6: (0.39, 0.77, 1.21, 2.34), 8: (0.335, 0.66, 0.975, 1.42, 2.74)}
STEM_POINTS = (0.36, 0.69, 1.0, 1.45, 2.79)
TAPS, PHASES, GROUP, STEM_ROWS, GAP = 9, 4, 8, 4, 16  # as in conv.c
CHANNEL_MULTIPLE = 16

_ARRAYS = ("features", "stem_weight", "stem_bias", "weight", "values", "products", "maps")


class _Axis(ctypes.Structure):
    _fields_ = [(name, c_int64) for name in ("pixels", "tiles", "outputs", "points")] + [("matrices", c_void_p * 3)]


class _Arrays(ctypes.Structure):
    _fields_ = [(name, c_void_p) for name in _ARRAYS]


class _Conv(ctypes.Structure):
    _fields_ = [
        *((name, c_int64) for name in ("images", "channels", "filters", "colours", "threads")),
        *((name, _Axis) for name in ("y", "x")),
        *((name, c_void_p) for name in ("stem_rows", "stem_out", "active")),
        *((name, _Arrays) for name in ("of", "d")),
    ]


class Axis(NamedTuple):
    pixels: int
    tiles: int
    outputs: int  # of a tile

    @classmethod
    def over(cls, pixels: int) -> "Axis":
        """With the tiles that take the fewest products."""
        wanted = (pixels - 7) // 2
        outputs = min(POINTS, key=lambda m: math.ceil(wanted / m) * (2 * m + 7))
        return cls(pixels, math.ceil(wanted / outputs), outputs)

    @property
    def points(self) -> int:
        return self.outputs + 4

    @property
    def span(self) -> int:
        return 2 * self.tiles * self.outputs + TAPS - 1


class Sizes(NamedTuple):
    images: int
    channels: int
    filters: int
    colours: int  # 0 without a stem
    y: Axis
    x: Axis

    @classmethod
    def of(cls, x: Tensor, weight: Tensor, stem: list[Tensor]) -> "Sizes":
        (images, inputs, *sides), (filters, channels, *taps) = x.shape, weight.shape
        sides = [side - (TAPS - 1 if stem else 0) for side in sides]
        below = [(channels, inputs, TAPS, TAPS), (channels,)] if stem else []
        fits = [part.shape for part in stem] == below and (bool(stem) or inputs == channels) and taps == [TAPS, TAPS]
        is_float = all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in (x, weight, *stem))
        if not (fits and is_float and min(sides) >= TAPS) or channels % CHANNEL_MULTIPLE or filters % CHANNEL_MULTIPLE:
            shapes = [list(tensor.shape) for tensor in (x, *stem, weight)]
            raise RuntimeError(f"The 9x9 convolution takes float32 on the CPU, in shapes that fit, not {shapes}.")
        return cls(images, channels, filters, inputs if stem else 0, *map(Axis.over, sides))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of conv.c's arrays."""
        images, channels, filters, colours, y, x = self
        points, tiles = y.points * x.points, images * y.tiles * x.tiles
        return {
            "values": (points, PHASES * channels * (filters + tiles) + GAP),
            "products": (points, tiles + 1, filters + GAP),
            "maps": (images, y.tiles * y.outputs, x.tiles * x.outputs, filters),
            "active": (images if colours else 0, channels * y.span * x.span),
        }

    def convolve(self, of: dict[str, Tensor], d: dict[str, Tensor], **others: Tensor) -> None:
        axes = (_Axis(*a, a.points, tuple(m.data_ptr() for m in _matrices(a.outputs))) for a in (self.y, self.x))
        threads = threads_for(math.prod(self.shapes()["products"]) * self.channels)
        job = _Conv(*self[:4], threads, *axes, stem_out=_stem_matrices()[2].data_ptr())
        for fields, tensors in ((job.of, of), (job.d, d), (job, others)):
            for name, tensor in tensors.items():
                setattr(fields, name, tensor.data_ptr())
        library().convolve(job)


def native_winograd_conv(x: Tensor, weight: Tensor, stem: tuple[Tensor, ...] = ()) -> Tensor:
    """With the `stem`'s weight and bias, `x` is the images, and gets no gradient."""
    height, width = ((side - 7 - (TAPS - 1 if stem else 0)) // 2 for side in x.shape[2:])
    filters, channels = (-size % CHANNEL_MULTIPLE for size in weight.shape[:2])  # to add
    x, widened = x if stem else _widened(x, 0, channels), [_widened(part, channels) for part in stem]
    maps = _forward(x, _widened(weight, filters, channels), widened)[0]
    return maps[:, :height, :width, : len(weight)].permute(0, 3, 1, 2)


@torch.library.custom_op("capsbench::winograd_conv", mutates_args=())
def _forward(x: Tensor, weight: Tensor, stem: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    sizes, (maps, values, active) = Sizes.of(x, weight, stem), _empty_outputs(x, weight, stem)
    arrays = {"weight": _channels_last(weight), "values": values, "maps": maps}
    arrays["products"] = x.new_empty(sizes.shapes()["products"])
    if stem:
        filters = torch.einsum("py,cryx->pxrc", _stem_matrices()[1], stem[0]).contiguous()
        arrays |= {"stem_weight": filters, "stem_bias": stem[1].contiguous()}
        sizes.convolve(arrays, {}, stem_rows=_stem_rows(x, sizes), active=active)
    else:
        sizes.convolve(arrays | {"features": _channels_last(x)}, {})
    return maps, values, active


@torch.library.custom_op("capsbench::winograd_conv_backward", mutates_args=())
def _backward(
    x: Tensor, weight: Tensor, stem: list[Tensor], values: Tensor, active: Tensor, grad: Tensor, of_weight: bool
) -> list[Tensor]:
    """The gradients of the weight, and of the stem or else of `x`."""
    sizes, (d_weight, *below) = Sizes.of(x, weight, stem), _empty_gradients(x, weight, stem)
    d = {"maps": grad.contiguous(), "values": torch.empty_like(values)} | ({"weight": d_weight} if of_weight else {})
    d["products"] = x.new_empty(sizes.shapes()["products"])
    if not stem:
        sizes.convolve({"values": values}, d | {"features": below[0]})
        return [d_weight, *below]
    groups, of_filter = math.ceil(sizes.images / GROUP), _stem_matrices()[1]
    d["stem_weight"] = x.new_empty(groups, len(of_filter), TAPS, sizes.colours, sizes.channels)
    d["stem_bias"] = x.new_zeros(groups, sizes.channels)
    sizes.convolve({"values": values}, d, stem_rows=_stem_rows(x, sizes), active=active)
    below[0].copy_(torch.einsum("py,pxrc->cryx", of_filter, d["stem_weight"].sum(0)))
    return [d_weight, below[0], d["stem_bias"].sum(0)]


@_forward.register_fake
def _empty_outputs(x: Tensor, weight: Tensor, stem: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    shapes = Sizes.of(x, weight, stem).shapes()
    return x.new_empty(shapes["maps"]), x.new_empty(shapes["values"]), x.new_empty(shapes["active"], dtype=torch.int8)


@_backward.register_fake
def _empty_gradients(x: Tensor, weight: Tensor, stem: list[Tensor], *rest: Any) -> list[Tensor]:
    d_weight, d_x = (torch.empty_like(tensor, memory_format=torch.channels_last) for tensor in (weight, x))
    return [d_weight, *map(torch.empty_like, stem)] if stem else [d_weight, d_x]


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, list[Tensor]], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2], *inputs[2], *output[1:])


def _differentiate(ctx: Any, grad: Tensor, *unused: None) -> tuple[Tensor | None, Tensor | None, list[Tensor]]:
    x, weight, *stem, values, active = ctx.saved_tensors

    def directly(weight: Tensor, *below: Tensor) -> Tensor:
        maps = F.conv2d(F.conv2d(x, below[0], below[1]).relu() if stem else below[0], weight, stride=2)
        return F.pad(maps, (0, grad.shape[2] - maps.shape[3], 0, grad.shape[1] - maps.shape[2])).permute(0, 2, 3, 1)

    if torch.is_grad_enabled():  # the gradient will itself be differentiated
        d_weight, *below = torch.func.vjp(directly, weight, *(stem or [x]))[1](grad)
    else:
        d_weight, *below = _backward(x, weight, stem, values, active, grad, ctx.needs_input_grad[1])
    return None if stem else below[0], d_weight if ctx.needs_input_grad[1] else None, below if stem else []


_forward.register_autograd(_differentiate, setup_context=_remember)


@cache
def _matrices(outputs: int) -> tuple[Tensor, Tensor, Tensor]:
    """For the data and the filter, of both phases; and for the output."""
    points = _around(POINTS[outputs])
    (data, filters, out), odd = minimal_filtering(points, 5), minimal_filtering(points[:-1], 4)
    data, filters = (
        torch.stack([even, F.pad(own, (0, 1, 0, 1))]) for even, own in zip((data, filters), odd, strict=False)
    )
    return data.float(), filters.float(), out.float()


@cache
def _stem_matrices() -> list[Tensor]:
    return [matrix.float().contiguous() for matrix in minimal_filtering(_around(STEM_POINTS), TAPS)]


def _around(positive: tuple[float, ...]) -> tuple[float, ...]:
    return (math.inf, *positive, *(-point for point in positive), 0)


def _stem_rows(images: Tensor, sizes: Sizes) -> Tensor:
    """[images, tiles, points, row, colours]."""
    of_data = _stem_matrices()[0]
    padded = F.pad(images, (0, sizes.x.span - sizes.x.pixels, 0, sizes.y.span - sizes.y.pixels))
    return torch.einsum("py,nrtxy->ntpxr", of_data, padded.unfold(2, len(of_data), STEM_ROWS)).contiguous()


def _widened(x: Tensor, *extra: int) -> Tensor:
    """With so many zeros along its first axes."""
    counts = [*extra, *[0] * (x.dim() - len(extra))]
    return F.pad(x, [side for count in reversed(counts) for side in (0, count)]) if any(extra) else x


def _channels_last(x: Tensor) -> Tensor:
    """[N, H, W, C]; a view where `x` is laid out so."""
    return x.permute(0, 2, 3, 1).contiguous()

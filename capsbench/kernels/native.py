"""The kernels in C, for a CPU. No pointer reaches them before its tensor has been checked."""

import ctypes
import hashlib
import sysconfig
from contextlib import suppress
from ctypes import c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

SOURCES = Path(__file__).with_name("c")
INSTRUCTIONS = ("avx512", "avx2", "baseline")  # a processor that has one has those after it
DIM_MULTIPLE = 4
IMAGE_BLOCK = 64  # the most images that a thread takes at once
PRODUCTS_A_THREAD = 2**19  # fewer are done before another thread has woken

_SIZES = ("batch", "children", "in_dim", "parents", "out_dim")
_SWITCHES = ("moments", "mass", "zero_logit", "detach", "image_parts", "child_parts")
_INPUTS = ("u", "weight", "parent", "activation")
_OTHER_ARRAYS = ("grad", "normaliser", "sums", "d_u", "d_weight", "d_activation", "couplings", "dots")


class _Pass(ctypes.Structure):
    _fields_ = [(name, c_int64) for name in _SIZES + _SWITCHES] + [(name, c_void_p) for name in _INPUTS + _OTHER_ARRAYS]


class _Matrices(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("strides", c_int64 * 3)]


class _Product(ctypes.Structure):
    _fields_ = [("sizes", c_int64 * 4), ("parts", c_int64), ("a", _Matrices), ("b", _Matrices), ("out", c_void_p)]


class Library:
    """One build. `forward` and `backward` serve both passes, and take what the PyTorch versions take."""

    def __init__(self, path: Path) -> None:
        self._c = ctypes.CDLL(str(path))

    def forward(self, inputs: list[Tensor], zero_logit: bool, bf16: bool) -> tuple[Tensor, Tensor]:
        job = _job(inputs)
        job.zero_logit = zero_logit
        sums, normaliser = _sums(job, inputs), inputs[0].new_empty(job.batch, job.children)
        self._route(job, sums=sums, normaliser=normaliser)
        return _total(sums), normaliser

    def backward(
        self, inputs: list[Tensor], normaliser: Tensor, grad: Tensor, bf16: bool, detach: bool
    ) -> list[Tensor]:
        job = _job(inputs)
        job.detach = detach
        _check("normaliser", normaliser, (job.batch, job.children))
        _check("grad", grad, inputs[2].shape)
        u, weight = inputs[:2]
        d_u, d_weight, sums = torch.empty_like(u), u.new_zeros(job.image_parts, *weight.shape), _sums(job, inputs)
        more = {"d_activation": torch.empty_like(normaliser)} if job.moments else {}
        self._route(job, grad=grad, normaliser=normaliser, sums=sums, d_u=d_u, d_weight=d_weight, **more)
        return [d_u, _total(d_weight), _total(sums), *more.values()]

    def derivatives(self, u: Tensor, weight: Tensor, c: Tensor | None, q: Tensor | None, by_c: bool) -> list[Tensor]:
        """As in given.py."""
        job = _job(inputs := [u, weight, u.new_zeros(len(u), *weight.shape[2:]) if q is None else q])
        shape, arrays = (job.children, job.parents, job.batch), {"sums": _sums(job, inputs)}
        arrays |= {"dots": u.new_empty(shape)} if by_c else {}
        if c is not None:
            _check("c", c, shape)
            arrays["couplings"] = c
        if c is not None and q is not None:
            arrays |= {"grad": q, "d_u": torch.empty_like(u), "d_weight": u.new_zeros(job.image_parts, *weight.shape)}
        self._route(job, **arrays)
        first = arrays["dots"] if by_c else _total(arrays["sums"])
        return [first, arrays["d_u"], _total(arrays["d_weight"])] if "grad" in arrays else [first]

    def bmm(self, a: Tensor, b: Tensor) -> Tensor:
        """`torch.bmm`, for operands with any strides."""
        (count, rows, depth), columns = a.shape, b.shape[-1]
        _check("a", a, a.shape, contiguous=False)
        _check("b", b, (count, depth, columns), contiguous=False)
        out = a.new_empty(count, rows, columns) if depth else a.new_zeros(count, rows, columns)
        operands = (_Matrices(x.data_ptr(), x.stride()) for x in (a, b))
        job = _Product((count, rows, depth, columns), threads_for(out.numel() * depth), *operands, out.data_ptr())
        _require_memory(self._c.capsbench_multiply(ctypes.byref(job)))
        return out

    def convolve(self, job: ctypes.Structure) -> None:
        _require_memory(self._c.capsbench_convolve(ctypes.byref(job)))

    def _route(self, job: _Pass, **arrays: Tensor) -> None:
        for name, tensor in arrays.items():
            setattr(job, name, tensor.data_ptr())
        _require_memory(self._c.capsbench_route(ctypes.byref(job)))


@cache
def libraries() -> dict[str, Library]:
    """The builds of the present sources that this processor can run, fastest first."""
    sources = b"".join(file.read_bytes() for file in sorted(SOURCES.glob("*.[ch]")))
    version, widest = hashlib.sha256(sources).hexdigest()[:8], torch.backends.cpu.get_cpu_capability().lower()
    usable = INSTRUCTIONS[INSTRUCTIONS.index(widest) if widest in INSTRUCTIONS else -1 :]
    found = {}
    for name in usable:
        with suppress(OSError):  # it is not built, or was built for another system
            found[f"native-{name}"] = Library(SOURCES / f"{name}_{version}{sysconfig.get_config_var('EXT_SUFFIX')}")
    return found


def suits(u: Tensor, weight: Tensor) -> bool:
    fits = weight.shape[1] % DIM_MULTIPLE == weight.shape[3] % DIM_MULTIPLE == 0
    return u.is_cpu and u.dtype == torch.float32 and fits and u.numel() > 0 and weight.numel() > 0


def _job(inputs: list[Tensor]) -> _Pass:
    """Threads divide the children or the images: whichever leaves them the smaller sum to share."""
    u, weight = inputs[:2]
    if u.dim() != 3 or weight.dim() != 4 or len(inputs) not in (3, 4) or not suits(u, weight):
        raise ValueError(
            f"A native pass takes float32 u [B, I, K] and W [I, K, J, D] on the CPU, with K and D multiples of "
            f"{DIM_MULTIPLE}, not {u.dtype} {list(u.shape)} and {list(weight.shape)} on {u.device}."
        )
    batch, (children, in_dim, parents, out_dim), moments = len(u), weight.shape, len(inputs) == 4
    mass = inputs[2].shape[2:] == (out_dim + 1,)
    parent = (batch, parents, 2 * out_dim + 1 if moments else out_dim + mass)
    job = _Pass(batch, children, in_dim, parents, out_dim, moments, mass, image_parts=1, child_parts=1)
    shapes = ((batch, children, in_dim), weight.shape, parent, (batch, children))
    for name, tensor, shape in zip(_INPUTS, inputs, shapes, strict=False):
        _check(name, tensor, shape)
        setattr(job, name, tensor.data_ptr())
    threads = threads_for(batch * weight.numel())
    if inputs[2].numel() > weight.numel() and batch >= threads * IMAGE_BLOCK:
        job.image_parts = threads
    else:
        job.child_parts = min(threads, children)
    return job


def _check(name: str, tensor: Tensor, shape: tuple[int, ...], contiguous: bool = True) -> None:
    if not (tensor.is_cpu and tensor.dtype == torch.float32 and tensor.shape == shape):
        raise ValueError(
            f"{name} must be float32 {list(shape)} on the CPU, not {tensor.dtype} {list(tensor.shape)} on "
            f"{tensor.device}."
        )
    if contiguous and not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, and has strides {tensor.stride()}.")


def threads_for(products: int) -> int:
    return min(torch.get_num_threads(), 1 + products // PRODUCTS_A_THREAD)


def _sums(job: _Pass, inputs: list[Tensor]) -> Tensor:
    return inputs[2].new_empty(job.child_parts, *inputs[2].shape)


def _total(parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)


def _require_memory(status: int) -> None:
    if status:
        raise MemoryError("A native kernel could not allocate its working memory.")

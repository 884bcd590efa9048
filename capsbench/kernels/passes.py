"""The one door to the fused passes: C on a CPU, Triton on a GPU where it proves right, else the PyTorch version.

A pass is `agree`, on (u, W, q), or `moments`, on (u, W, parents, activation). Each back end has
the same `forward` and `backward`. If `q` has one more column, which is not read, `agree` gives each parent's mass
there. To autograd and `torch.compile` it is one opaque operator.
"""

from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from capsbench.kernels import native
from capsbench.kernels.backends import TORCH, is_native, native_backend, note_backend, notice_if_not_built
from capsbench.kernels.formulas import by_formula
from capsbench.kernels.guard import proves_right, relative_errors, runs_triton

TRITON_IN_DIMS, TRITON_OUT_DIMS = (4, 8, 16), (16, 32)
WITH_MASS = "agree_with_mass"


def run_pass(kind: str, inputs: list[Tensor], zero_logit: bool, bf16: bool, detach: bool) -> Tensor:
    (u, weight), (_, own, parents, *rest) = widened(*inputs[:2]), inputs
    dim, wide, vectors = own.shape[3], weight.shape[3], 1 if kind == "agree" else 2  # q; or centre and precision
    if dim == wide:
        return fused_pass(kind, [u, weight, parents, *rest], zero_logit, bf16, detach)[0]
    parts = parents.split(dim, dim=2)
    parents = torch.cat([*(F.pad(part, (0, wide - dim)) for part in parts[:vectors]), *parts[vectors:]], dim=2)
    sums = fused_pass(kind, [u, weight, parents, *rest], zero_logit, bf16, detach)[0]
    return torch.cat([part[..., :dim] for part in sums.split(wide, dim=2)], dim=2)


def widened(u: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """To the next sizes that the device's kernels take, by zeros, which add nothing."""
    sizes = weight.shape[1], weight.shape[3]
    if runs_triton(u):
        taken = zip(sizes, (TRITON_IN_DIMS, TRITON_OUT_DIMS), strict=True)
        more_in, more_out = (next((own - size for own in dims if own >= size), 0) for size, dims in taken)
    else:
        more_in, more_out = (-size % native.DIM_MULTIPLE if is_native(u) else 0 for size in sizes)
    if more_in or more_out:
        u, weight = F.pad(u, (0, more_in)), F.pad(weight, (0, more_out, 0, 0, 0, more_in))
    return u.contiguous(), weight.contiguous()


@torch.library.custom_op("capsbench::fused_pass", mutates_args=())
def fused_pass(kind: str, inputs: list[Tensor], zero_logit: bool, bf16: bool, detach: bool) -> tuple[Tensor, Tensor]:
    return _backend(kind, inputs, zero_logit, bf16, detach).forward(inputs, zero_logit, bf16)


@torch.library.custom_op("capsbench::fused_pass_backward", mutates_args=())
def _fused_pass_backward(
    kind: str, inputs: list[Tensor], normaliser: Tensor, grad: Tensor, zero_logit: bool, bf16: bool, detach: bool
) -> list[Tensor]:
    backend = _backend(kind, inputs, zero_logit, bf16, detach)
    return backend.backward(inputs, normaliser, grad.contiguous(), bf16, detach)


@fused_pass.register_fake
def _forward_shapes(kind: str, inputs: list[Tensor], *flags: bool) -> tuple[Tensor, Tensor]:
    return torch.empty_like(inputs[2]), inputs[0].new_empty(inputs[0].shape[:2])


@_fused_pass_backward.register_fake
def _backward_shapes(kind: str, inputs: list[Tensor], *rest: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in inputs]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.kind, tensors, *ctx.flags = inputs
    ctx.save_for_backward(*tensors, output[1])


def _differentiate(ctx: Any, grad: Tensor, of_normaliser: Tensor) -> tuple[Any, ...]:
    *tensors, normaliser = ctx.saved_tensors
    if torch.is_grad_enabled():  # the gradient will itself be differentiated
        zero_logit, _, detach = ctx.flags
        gradients = torch.func.vjp(partial(by_formula, ctx.kind, zero_logit, detach), *tensors)[1](grad)
        return None, list(gradients), None, None, None
    return None, _fused_pass_backward(ctx.kind, tensors, normaliser, grad, *ctx.flags), None, None, None


fused_pass.register_autograd(_differentiate, setup_context=_remember)


def backend_for(kind: str, inputs: list[Tensor], *flags: bool) -> str:
    u, weight = inputs[:2]
    form = WITH_MASS if inputs[2].shape[2] == weight.shape[3] + 1 else kind
    if suits_triton(u, weight) and triton_is_right(form, (len(u), *weight.shape), u.device, *flags):
        return "triton"
    if u.is_cpu:
        notice_if_not_built()
    return native_backend() if is_native(*inputs) and native.suits(u, weight) else TORCH


def implementation(kind: str, backend: str) -> ModuleType | native.Library:
    return native.libraries().get(backend) or import_module(f"capsbench.kernels.{kind.partition('_')[0]}_{backend}")


def _backend(kind: str, inputs: list[Tensor], *flags: bool) -> ModuleType | native.Library:
    backend = backend_for(kind, inputs, *flags)
    note_backend(backend)
    return implementation(kind, backend)


def suits_triton(u: Tensor, weight: Tensor) -> bool:
    fits = weight.shape[1] in TRITON_IN_DIMS and weight.shape[3] in TRITON_OUT_DIMS
    return fits and u.dtype == torch.float32 and runs_triton(u) and runs_triton(weight)


@cache
def triton_is_right(
    kind: str, sizes: tuple[int, ...], device: torch.device, zero_logit: bool, bf16: bool, detach: bool
) -> bool:
    """Before the kernel's first use at these sizes, compare it with the PyTorch version: output and every gradient."""
    return proves_right(
        kind, lambda: kernel_errors(kind, example_inputs(kind, sizes, device), zero_logit, bf16, detach), bf16
    )


def kernel_errors(kind: str, inputs: list[Tensor], zero_logit: bool, bf16: bool, detach: bool) -> list[float]:
    def results(backend: str, tensors: list[Tensor]) -> list[Tensor]:
        module = implementation(kind, backend)
        out, normaliser = module.forward(tensors, zero_logit, bf16)
        return [out, *module.backward(tensors, normaliser, tensors[2].flip(0, 2), bf16, detach)]

    return relative_errors(results("triton", inputs), results("torch", [x.double() for x in inputs]))


def example_inputs(kind: str, sizes: tuple[int, ...], device: torch.device) -> list[Tensor]:
    """Inputs whose couplings are far from uniform, drawn without touching the run's random streams."""
    batch, children, in_dim, parents, out_dim = sizes
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    u, weight = normal(batch, children, in_dim) / in_dim**0.5, normal(children, in_dim, parents, out_dim) / 2
    q = normal(batch, parents, out_dim) / 2
    if kind != "moments":
        return [u, weight, F.pad(q, (0, int(kind == WITH_MASS)))]
    gaussians = torch.cat([q, 0.5 + normal(*q.shape).abs() / 2, 4 + normal(batch, parents, 1)], dim=2)
    return [u, weight, gaussians, u.norm(dim=2)]

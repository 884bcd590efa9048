"""The Triton kernels: on a GPU if there is one, else in Triton's interpreter; and compiled for real cards."""

from importlib import import_module

import pytest
import torch

from capsbench.kernels import given, guard, passes
from capsbench.routing.votes import Votes

from helpers import float64_pass, skip_on_older_cards

pytest.importorskip("triton")
pytestmark = skip_on_older_cards
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

# batch, children, in_dim, parents, out_dim
SIZES = [(1, 1, 8, 1, 16), (1, 13, 8, 3, 16), (70, 9, 8, 2, 16), (3, 37, 4, 5, 32), (5, 6, 16, 11, 16)]


def results(kind, backend, inputs, grad, zero_logit, detach, bf16=False):
    module = passes.implementation(kind, backend)
    out, normaliser = module.forward(inputs, zero_logit, bf16)
    return [out, *module.backward(inputs, normaliser, grad, bf16, detach)]


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("kind", ["agree", "agree_with_mass", "moments"])
@pytest.mark.parametrize(("zero_logit", "detach"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.slow
def test_output_and_every_gradient_match_float64(backend, kind, sizes, zero_logit, detach, monkeypatch):
    monkeypatch.setattr("capsbench.kernels.triton_common.PROGRAMS", 8)  # several tiles a group, several groups
    monkeypatch.setattr("capsbench.kernels.tiles.CPU_TILE", 500)
    inputs = passes.example_inputs(kind, sizes, DEVICE)
    grad = torch.randn_like(inputs[2])
    ours = results(kind, backend, inputs, grad, zero_logit, detach)
    for got, expected in zip(ours, float64_pass(kind, inputs, grad, zero_logit, detach), strict=True):
        torch.testing.assert_close(got.double(), expected, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.slow
def test_the_sums_under_given_couplings_match_float64(sizes, monkeypatch):
    monkeypatch.setattr("capsbench.kernels.triton_common.PROGRAMS", 8)
    assert given.triton_is_right.__wrapped__(sizes, DEVICE, False)


@pytest.mark.parametrize("kind", ["agree", "moments"])
def test_the_check_at_the_start_of_a_run_accepts_a_right_kernel_and_rejects_a_wrong_one(kind, monkeypatch, capsys):
    check = passes.triton_is_right.__wrapped__
    assert check(kind, (4, 9, 8, 3, 16), DEVICE, False, False, False)

    module = import_module(f"capsbench.kernels.{kind}_triton")
    backward = module.backward
    for spoil in (lambda x: x * 1.01, lambda x: x * torch.nan):
        monkeypatch.setattr(module, "backward", lambda *a, f=spoil: [*backward(*a)[:-1], f(backward(*a)[-1])])
        assert not check(kind, (4, 9, 8, 3, 16), DEVICE, False, False, False)
    monkeypatch.setattr(module, "forward", lambda *a: 1 / 0)
    monkeypatch.setattr(guard, "_unbuilt", [])
    assert not any(check(kind, (batch, 9, 8, 3, 16), DEVICE, False, False, False) for batch in (4, 5, 6))
    assert capsys.readouterr().err.count("PyTorch takes its place") == 3


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["dynamic", "attention", "inverted", "em", "heinsen", "max-min", "self", "graph"])
def test_every_routers_main_work_has_a_kernel_that_agrees_with_stored_votes(name, monkeypatch, backends_used, fused):
    import capsbench

    monkeypatch.setattr(passes, "runs_triton", lambda x: True)
    in_dim, out_dim = (6, 10) if name in ("inverted", "em", "max-min") else (8, 16)  # those are widened
    router = capsbench.make_router(name, 10, 3, in_dim, out_dim, types=2, shared_weights=True, weight_std=0.4)
    u = capsbench.squash(torch.randn(3, 10, in_dim, device=DEVICE)).requires_grad_()
    router.to(DEVICE)
    tuned, stored = router(u), router.route_with(Votes, u)
    grads = [torch.autograd.grad(out.pose[..., 0].sum(), [u, router.weight]) for out in (tuned, stored)]
    torch.testing.assert_close((*tuned, *grads[0]), (*stored, *grads[1]), rtol=1e-3, atol=1e-4)
    assert backends_used == {"triton"}


@pytest.mark.cuda
@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU: the interpreter has no bf16 matmul")
@pytest.mark.parametrize("kind", ["agree", "moments"])
def test_bf16_is_close_and_repeatable_at_full_size(kind):
    inputs = passes.example_inputs(kind, (128, 1152, 8, 10, 16), DEVICE)
    assert max(passes.kernel_errors(kind, inputs, False, True, False)) < 2e-2
    first, second = (results(kind, "triton", inputs, inputs[2], False, False, True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)

"""The fused squash and fold: on a GPU if there is one, else in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

import capsbench
from capsbench.kernels import fusions
from capsbench.kernels.conv import space_to_depth_conv

from helpers import skip_on_older_cards, training

pytest.importorskip("triton")
pytestmark = [pytest.mark.cuda, skip_on_older_cards]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def anywhere(monkeypatch):
    monkeypatch.setattr(fusions, "runs_triton", lambda x: x.dtype != torch.float64)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def with_gradients(function, *inputs, second=False):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    grads = torch.autograd.grad(out.double().sin().sum(), leaves, create_graph=second)
    if second:
        grads = torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)
    return [x.double() for x in (out, *grads)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("shape", [(8,), (3, 100, 8), (2, 7, 5)], ids=str)
def test_squash_is_right_from_zero_to_huge(shape, dtype, tolerance, backends_used):
    s = torch.randn(4, *shape, device=DEVICE).to(dtype)
    s[0], s[1], s[2] = 0, s[1] * 1e-4, s[2] * 1e4
    with fusions.tuned():
        ours, exact = (with_gradients(capsbench.squash, x) for x in (s, s.double()))
    torch.testing.assert_close(ours, exact, rtol=tolerance, atol=tolerance)
    assert backends_used == {"triton"}


@pytest.mark.parametrize(("shape", "border"), [((2, 5, 12, 10), 0), ((1, 3, 11, 14), 0), ((3, 16, 7, 5), 4)], ids=str)
@pytest.mark.parametrize("second", [False, True])
def test_bias_relu_padding_and_both_folds_give_the_direct_convolution(shape, border, second, backends_used):
    inputs = [torch.randn(size, device=DEVICE) / 4 for size in (shape, (4, shape[1], 9, 9), shape[1:2])]

    def direct(x, weight, bias):
        return F.conv2d(F.relu(x + bias[:, None, None]), weight, stride=2, padding=border)

    ours = with_gradients(lambda x, w, bias: space_to_depth_conv(x, w, border, bias), *inputs, second=second)
    exact = with_gradients(direct, *(x.double() for x in inputs), second=second)
    torch.testing.assert_close(ours, exact, rtol=1e-3, atol=1e-3)
    assert backends_used == {"triton"}


def test_the_weight_is_cast_in_passing_and_its_gradient_stays_float32(backends_used):
    weight = torch.randn(4, 6, 9, 9, device=DEVICE, requires_grad=True)
    folded = fusions.fold(weight, torch.bfloat16)
    torch.testing.assert_close(folded, fusions.PLAIN["fold"](weight, 0, torch.bfloat16))
    folded.sum().backward()
    assert weight.grad.dtype == torch.float32 and (weight.grad == 1).all() and backends_used == {"triton"}


@pytest.mark.parametrize("path", ["plain", "tuned"])
def test_only_the_tuned_path_fuses(path, backends_used):
    training(router="none", path=path, device=DEVICE).step.run()
    assert ("triton" in backends_used) == (path == "tuned")


def test_a_wrong_kernel_gives_way_to_pytorch(monkeypatch, capsys, backends_used):
    monkeypatch.setattr(fusions, "fusion_is_right", fusions.fusion_is_right.__wrapped__)
    monkeypatch.setattr("capsbench.kernels.fusions_triton.squash_backward", lambda inputs, out, grad: [grad])
    s = torch.randn(3, 8, device=DEVICE)
    with fusions.tuned():
        torch.testing.assert_close(with_gradients(capsbench.squash, s), with_gradients(fusions.PLAIN["squash"], s))
    assert "squash kernel is not used" in capsys.readouterr().err and backends_used == {"torch"}

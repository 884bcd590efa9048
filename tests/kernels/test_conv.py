import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from capsbench.kernels.conv import space_to_depth_conv, winograd_conv


@pytest.mark.parametrize("fast", [space_to_depth_conv, winograd_conv])
@given(st.integers(1, 3), st.integers(1, 4), st.integers(9, 34), st.integers(9, 34))
def test_output_and_gradients_equal_the_direct_convolution(fast, batch, channels, height, width):
    x = torch.randn(batch, channels, height, width, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(5, channels, 9, 9, dtype=torch.float64, requires_grad=True)
    outs = fast(x, weight), F.conv2d(x, weight, stride=2)
    torch.testing.assert_close(*([out, *torch.autograd.grad(out.sin().sum(), [x, weight])] for out in outs))


@pytest.mark.parametrize("side", [20, 24, 32])
def test_winograd_keeps_five_digits_in_float32(side):
    x, weight = torch.randn(2, 256, side, side).relu(), torch.randn(16, 256, 9, 9)
    exact = F.conv2d(x.double(), weight.double(), stride=2)
    assert (winograd_conv(x, weight) - exact).norm() / exact.norm() < 1e-5

"""A convolutional capsule layer, under any router."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capsbench.errors import UserError
from capsbench.routing.matrices import use_matrix_weights
from capsbench.routing.registry import router_of_shape
from capsbench.routing.router import Capsules, Router, Shape


class ConvCapsules(nn.Module):
    """At each position, the capsules of a window are routed to `out_types` parents, with W shared over positions.

    It takes poses [B, H, W, in_types, in_dim], and activations [B, H, W, in_types] if they are not the poses'
    lengths. It gives `Capsules` of the same form. Padding is a child of pose and activation zero. With `matrix`, a
    pose of 16 numbers is a 4x4 matrix, and its vote is its product with a 4x4 W. Other keywords go to the router.
    """

    def __init__(
        self,
        router: str | Path | type[Router],
        in_types: int,
        out_types: int,
        in_dim: int = 8,
        out_dim: int = 8,
        kernel_size: int = 3,
        stride: int = 1,
        padding: int = 0,
        matrix: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if min(kernel_size, stride) < 1 or padding < 0:
            raise UserError("kernel_size and stride must be positive, and padding cannot be negative.")
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        shape = Shape(kernel_size**2 * in_types, out_types, in_dim, out_dim, in_types, (kernel_size, kernel_size))
        self.router = router_of_shape(router, shape, options)
        if matrix:
            use_matrix_weights(self.router)
        self.router.join_stack(is_last=False)

    def forward(self, pose: Tensor, activation: Tensor | None = None) -> Capsules:
        shape, least = self.router.shape, self.kernel_size - 2 * self.padding
        if not torch.jit.is_tracing() and (
            pose.shape[3:] != (shape.types, shape.in_dim) or min(pose.shape[1:3]) < least
        ):
            raise UserError(
                f"The layer takes [batch, height, width, {shape.types}, {shape.in_dim}], with sides of at least "
                f"{max(1, least)}, not {list(pose.shape)}."
            )
        u = self._windows(pose)  # [B, H', W', I, K]
        a = None if activation is None else self._windows(activation[..., None])[..., 0].flatten(0, 2)
        parents = self.router(u.flatten(0, 2), a)  # each window is an image to the router
        return Capsules(*(part.unflatten(0, u.shape[:3]) for part in parents))

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"

    def _windows(self, x: Tensor) -> Tensor:
        """[B, H, W, T, K] to [B, H', W', k k T, K]. An index has a faster gradient than `unfold`."""
        x = F.pad(x, (0, 0, 0, 0, *(self.padding,) * 4))
        positions = torch.arange(x.shape[1] * x.shape[2], device=x.device).view(x.shape[1], x.shape[2])
        index = positions.unfold(0, self.kernel_size, self.stride).unfold(1, self.kernel_size, self.stride)
        return x.flatten(1, 2).index_select(1, index.flatten()).unflatten(1, index.flatten(2).shape).flatten(3, 4)


def output_side(side: int, kernel_size: int, stride: int, padding: int) -> int:
    return (side + 2 * padding - kernel_size) // stride + 1

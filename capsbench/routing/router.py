"""The base class of every router."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, cast

import torch
from pydantic import BaseModel, ConfigDict, PositiveFloat
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from capsbench.errors import UserError
from capsbench.extensions.loading import PicklesWithSource
from capsbench.kernels.fusions import squash as squash
from capsbench.kernels.fusions import tuned
from capsbench.routing.matrices import SIDE, as_vector_weights
from capsbench.routing.sets import Axes, built_for, child_axes, route_unpadded, tensors_of
from capsbench.routing.tuned import FusedVotes
from capsbench.routing.votes import Votes


class Capsules(NamedTuple):
    """What a router or a network gives: a pose and a presence for each parent."""

    pose: Tensor  # [B, J, D]
    presence: Tensor  # [B, J], in (0, 1)

    @classmethod
    def from_pose(cls, pose: Tensor) -> "Capsules":
        """Capsules whose presence is their length."""
        return cls(pose, torch.linalg.vector_norm(pose, dim=-1))


class Shape(NamedTuple):
    """A router's sizes, and where its children lie."""

    children: int  # I
    parents: int  # J
    in_dim: int  # K
    out_dim: int  # D
    types: int = 1  # child i is of type i % types, at position i // types
    grid: tuple[int, int] | None = None  # the height and width of the positions, if they form one

    def child_types(self) -> Tensor:
        """int64 [I]."""
        return torch.arange(self.children) % self.types

    def child_positions(self) -> Tensor:
        """Each child's row and column, int64 [I, 2]."""
        if self.grid is None:
            raise UserError(
                "These children lie on no grid. A router that cannot do without one sets needs_grid = True."
            )
        return torch.cartesian_prod(*map(torch.arange, self.grid)).repeat_interleave(self.types, dim=0)


class Extras(NamedTuple):
    """What routers gave to `add_loss` and `log_metric`."""

    losses: list[Tensor]
    metrics: list[tuple[str, Tensor]]


class Router(PicklesWithSource, nn.Module):
    """Turns children `u` [B, I, K] into parents. A subclass writes `route`, and may add options."""

    class Options(BaseModel):
        model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

        weight_std: PositiveFloat = 0.01
        shared_weights: bool = False  # one W for each type of child, whatever its position
        zero_logit: bool = False  # an extra logit in the softmax, for "none of these parents"

    recipe: ClassVar[dict[str, Any]] = {}  # options that runs start from, in place of the defaults above
    tunable: ClassVar[dict[str, list[Any]]] = {}  # options or "loss", and the values that tuning may try
    is_control: ClassVar[bool] = False  # True if it does not route, so that no report credits its gain to routing
    takes_mask: ClassVar[bool] = False  # True if `route` is unmoved by padding, whose pose and activation are zero
    needs_grid: ClassVar[bool] = False  # True if it cannot run on children that lie on none
    capturable: ClassVar[bool] = True  # False if Python state or branches on values steer `route`
    normalised_over: ClassVar[Literal["parents", "children"] | None] = "parents"  # where its couplings sum to 1
    literals = ("recipe",)

    training_progress: Tensor  # a scalar that rises from 0 to 1 during training, and is 1 outside it
    vote_scale = 1.0
    _extras: Extras | None = None
    _share = 1.0  # of the batch, that the present call of `route` has
    _child_axes: Axes | None = None

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__()
        _check(shape)
        self.shape, self.options = shape, options
        self.votes_type: type[Votes] = FusedVotes
        rows = shape.types if options.shared_weights else shape.children
        start = torch.randn(rows, shape.in_dim, shape.parents, shape.out_dim) * options.weight_std
        self.weight = nn.Parameter(start)  # W [I, K, J, D]
        self.register_buffer("training_progress", torch.ones(()), persistent=False)

    def route(self, votes: Votes) -> Capsules:
        raise NotImplementedError(f"{type(self).__name__} needs a method route(self, votes)")

    def add_loss(self, term: Tensor) -> None:
        """In `route`: adds the mean of `term` to this step's loss."""
        if self._extras is not None:
            self._extras.losses.append(self._share * term.mean())

    def log_metric(self, name: str, value: Tensor | float) -> None:
        """In `route`: keeps the mean of `value` as a curve, in the record and in MLflow."""
        if self._extras is not None:
            number = value.detach() if isinstance(value, Tensor) else torch.full_like(self.training_progress, value)
            self._extras.metrics.append((name, number.float().mean()))

    def scale_for(self, tens: float) -> None:
        """Adapts it to `10 * tens` classes. Couplings start at 1 / classes, so a sum of votes needs longer ones."""
        self.vote_scale = tens

    def join_stack(self, is_last: bool) -> None:
        """Called once it is built, if it is one of several routed layers."""

    def forward(self, u: Tensor, activation: Tensor | None = None, mask: Tensor | None = None) -> Capsules:
        """`mask` [B, I] is false for padding. Under a shared W, there may be any number of children."""
        if activation is not None and mask is None and not activation.is_floating_point():
            activation, mask = None, activation
        return self.route_with(self.votes_type, u, activation, *([] if mask is None else [mask]))

    def route_with(
        self, votes_type: type[Votes], u: Tensor, activation: Tensor | None = None, mask: Tensor | None = None
    ) -> Capsules:
        if not torch.jit.is_tracing():
            _check_children(self, u, activation=activation, mask=mask)
        if activation is not None:
            u = torch.where(activation[..., None] != 0, u, 0)
        if mask is not None:
            u = torch.where((mask := mask.bool())[..., None], u, 0)
            activation = None if activation is None else torch.where(mask, activation, 0)
        route, children = partial(_route, self, votes_type), [u] if activation is None else [u, activation]
        if mask is not None and u.numel() and not _takes_mask(type(self)):
            return Capsules(*route_unpadded(self, route, mask, *children))
        if u.shape[1] == self.shape.children or (_takes_mask(type(self)) and not self.child_axes):
            return route(u, activation, mask)
        with built_for(self, torch.arange(u.shape[1], device=u.device)):
            return route(u, activation, mask)

    @property
    def child_axes(self) -> Axes:
        self._child_axes = child_axes(self) if self._child_axes is None else self._child_axes
        return self._child_axes

    @contextmanager
    def weighing(self, share: float) -> Iterator[None]:
        """While it routes only that share of a batch."""
        self._share = share
        try:
            yield
        finally:
            self._share = 1.0

    def extra_repr(self) -> str:
        return f"{self.shape}, {self.options}"


def votes_of(router: Router, votes_type: type[Votes], u: Tensor, activation: Tensor | None = None) -> Votes:
    in_dim, weight = router.shape.in_dim, cast(Tensor, router.weight)
    if votes_type is FusedVotes and (u.is_meta or not u.numel()):
        votes_type = Votes
    if router.vote_scale != 1:
        weight = weight * router.vote_scale
    if weight.shape[1] == SIDE < in_dim:
        weight = as_vector_weights(weight, in_dim)
    dtype = torch.promote_types(weight.dtype, torch.float32)
    bf16 = torch.is_autocast_enabled(_device_type(u))
    votes = votes_type(u.to(dtype), weight.to(dtype), router.options.zero_logit, bf16)
    if activation is not None:
        votes.activation = activation.to(dtype)
    return votes


def routers_in(network: nn.Module) -> list[Router]:
    return [module for module in network.modules() if isinstance(module, Router)]


@contextmanager
def collecting_extras(network: nn.Module) -> Iterator[Extras]:
    """Gathers what the network's routers give to `add_loss` and `log_metric` meanwhile. Otherwise that is dropped."""
    extras, routers = Extras([], []), routers_in(network)
    for router in routers:
        router._extras = extras
    try:
        yield extras
    finally:
        for router in routers:
            router._extras = None


@contextmanager
def routing_with(network: nn.Module, votes_type: type[Votes]) -> Iterator[None]:
    before = {router: router.votes_type for router in routers_in(network)}
    for router in before:
        router.votes_type = votes_type
    try:
        yield
    finally:
        for router, own in before.items():
            router.votes_type = own


def _check(shape: Shape) -> None:
    children, types, grid = shape.children, shape.types, shape.grid
    if min(children, shape.parents, shape.in_dim, shape.out_dim, types) < 1 or children % types:
        raise UserError(f"Sizes must be positive, and children a multiple of types: {shape}.")
    if grid is not None and (len(grid) != 2 or min(grid) < 1 or grid[0] * grid[1] * types != children):
        raise UserError(f"A grid of {list(grid)} positions with {types} types does not hold {children} children.")


def _check_children(router: Router, u: Tensor, **each_child: Tensor | None) -> None:
    children, _, in_dim, _, types, grid = router.shape
    count, is_shared = u.shape[1] if u.dim() == 3 else 0, router.options.shared_weights
    fits = count > 0 and count % types == 0 and (count <= children or not grid) if is_shared else count == children
    if not fits or u.shape[2] != in_dim:
        many = f"{f'up to {children}' if grid else 'any number'}{f', in multiples of {types}' * (types > 1)}"
        advice = (
            "" if is_shared or count in (0, children) else " With shared_weights=True, it takes any number of children."
        )
        raise UserError(
            f"The router takes [batch, {many if is_shared else children}, {in_dim}], not {list(u.shape)}.{advice}"
        )
    for name, tensor in each_child.items():
        if tensor is not None and tensor.shape != u.shape[:2]:
            raise UserError(
                f"The {name} must be [batch, children], which is {list(u.shape[:2])}, not {list(tensor.shape)}."
            )


def _takes_mask(kind: type[Router]) -> bool:
    """Only the class that wrote `route` can say so."""
    return next(vars(own) for own in kind.__mro__ if "route" in vars(own)).get("takes_mask", False)


def _route(
    router: Router, votes_type: type[Votes], u: Tensor, activation: Tensor | None = None, mask: Tensor | None = None
) -> Capsules:
    def in_float32() -> Capsules:
        votes = votes_of(router, votes_type, u, activation)
        votes.mask = mask
        # Softmax and statistics stay in float32; under autocast, only the kernels' matmuls use bf16.
        with torch.autocast(_device_type(u), enabled=False), tuned(isinstance(votes, FusedVotes)):
            return router.route(votes)

    if (dtype := router.weight.dtype).itemsize >= 4:
        return in_float32()
    state = tensors_of(router).items()  # in half precision, and widened for the call
    with _reparametrize_module(router, {name: x.float() for name, x in state if x.is_floating_point()}):
        return Capsules(*(part.to(dtype) for part in in_float32()))


def _device_type(u: Tensor) -> str:
    return "cpu" if u.is_meta else u.device.type  # autocast knows no meta device

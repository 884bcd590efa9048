"""The base class of every network, and building one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from capsbench.console import size
from capsbench.extensions.loading import PicklesWithSource, load_class
from capsbench.model.layers import Decoder, Standardise
from capsbench.model.read_out import ReadOut
from capsbench.routing.registry import check_options, router_class
from capsbench.routing.router import Capsules, Router, Shape
from capsbench.routing.votes import Votes
from capsbench.seeds import derive_seed
from capsbench.settings.definition import Settings

N = TypeVar("N", bound=nn.Module)


class Task(NamedTuple):
    image: tuple[int, int, int]  # C, H, W; for capsules 1, I, K
    classes: int


class Footprint(NamedTuple):
    """The least memory of a training step."""

    bytes: int = 0
    cause: str = ""  # a sentence that names what is large


class Network(PicklesWithSource, nn.Module):
    """Turns images [B, C, H, W] in [0, 1] into `Capsules`. A subclass calls `self.standardise` first."""

    input: ClassVar[str] = "images"  # or "capsules", which come as [B, I, K]
    takes: ClassVar[tuple[str, ...]] = ()  # of those that the CapsNet takes
    literals = ("input", "takes")

    learned_read_out: ReadOut  # unless the run's is fixed

    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__()
        self.standardise = Standardise(task.image[0], settings.standardise)
        self.decoder: Decoder | None = None

    @classmethod
    def footprint(cls, settings: Settings, task: Task, batch: int) -> Footprint:
        """Without building it. This is also where it refuses a task."""
        return Footprint()

    @classmethod
    def is_calibrated(cls, capsule_layers: int) -> bool:
        """Whether its routers' starting weights are scaled on training images."""
        return False


class RoutedNetwork(Network):
    """A network that takes `router`. Its last layer, `self.router`, routes to the classes."""

    router: Router

    def class_children(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """The poses [B, I, K] that `self.router` takes, and their activations if those are not their lengths."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Capsules:
        u, activation = self.class_children(images)
        return self.router(u) if activation is None else self.router(u, activation)

    @classmethod
    def router_shapes(cls, settings: Settings, task: Task) -> list[tuple[int, Shape]]:
        """For each routed layer, its windows in one image and its router's shape."""
        raise NotImplementedError

    @classmethod
    def is_calibrated(cls, capsule_layers: int) -> bool:
        return capsule_layers > 1

    @classmethod
    def footprint(cls, settings: Settings, task: Task, batch: int) -> Footprint:
        layers = cls.router_shapes(settings, task)
        weights = sum(4 * math.prod(shape[:4]) for _, shape in layers)
        children = sum(4 * batch * windows * shape.children * shape.in_dim for windows, shape in layers)
        votes = [4 * batch * windows * shape.children * shape.parents * shape.out_dim for windows, shape in layers]
        # A parameter has a gradient and two moments, and an activation has a gradient.
        least = 4 * weights + 2 * children + (2 * sum(votes) if settings.path == "plain" else 0)
        windows, shape = layers[votes.index(max(votes))]
        sizes = f"{windows * shape.children:,} capsules x {shape.parents:,} {'classes' if windows == 1 else 'types'}"
        whose = "Its votes" if len(layers) == 1 else "The votes of one layer"
        return Footprint(
            least,
            f"{whose} are {batch} images x {sizes} x {shape.out_dim} = "
            f"{size(max(votes))}, which only --path plain stores, and W is {size(weights)}.",
        )


def network_class(settings: Settings) -> type[Network]:
    return load_class(settings.extension("model"), Network)


def build_network(settings: Settings, task: Task) -> Network:
    with seeded(settings, "network"):
        network = network_class(settings)(settings, task)
    if settings.read_out == "learned":
        network.learned_read_out = ReadOut(task.classes)
        network.learned_read_out.follow(network)
    if isinstance(network, RoutedNetwork) and settings.scale_votes and settings.takes("scale_votes"):
        scale = type(network.router).scale_for if settings.read_out == "learned" else Router.scale_for
        scale(network.router, task.classes / 10)
    if settings.path == "tuned":
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):  # and no other module: W has four axes too
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    return network


def place(network: N, device: torch.device) -> N:
    """Apple's MPS has given wrong gradients for channels-last weights."""
    for parameter in network.parameters() if device.type == "mps" else ():
        parameter.data = parameter.data.contiguous()
    return network.to(device)


def build_router(settings: Settings, shape: Shape) -> Router:
    kind = router_class(settings.extension("router"))
    router = kind(shape, check_options(settings.router, kind, settings.options))
    if settings.path == "plain":
        router.votes_type = Votes
    return router


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@contextmanager
def seeded(settings: Settings, part: str) -> Iterator[None]:
    """Each part has its own random stream, so it starts the same whatever the other parts are."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(settings.seed, part))
        yield

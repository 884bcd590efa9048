"""One training step, from composing the batch to the optimiser, as a function of fixed buffers."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from capsbench.console import say
from capsbench.data.dataset import Split
from capsbench.data.scenes import compose, jittered, overlay, to_pixels
from capsbench.errors import UserError, describe
from capsbench.extensions.loading import load_class
from capsbench.model.encoders import Encoder
from capsbench.model.losses import Loss, reconstruction_loss
from capsbench.model.networks import Network
from capsbench.routing.router import Extras, collecting_extras, routers_in
from capsbench.settings.definition import Settings
from capsbench.training.device import autocast
from capsbench.training.evaluation import is_right
from capsbench.training.graph import capture
from capsbench.training.measuring import peak_bytes, synchronize
from capsbench.training.optimiser import Optimiser

WARM_UP_RATE = 1e-4  # small, so that the rehearsed steps stay finite
METRIC_NAME = re.compile(r"\w[\w -]{0,59}", re.ASCII)  # one that MLflow takes


class Step:
    """Reads `layout` and `scheduled`, and writes `scores` and `logged`. Nothing else crosses to or from the host,
    so the whole step can be replayed as one CUDA graph.
    """

    def __init__(
        self, settings: Settings, network: Network, source: Split, size: tuple[int, int], layout: Tensor
    ) -> None:
        self.settings, self.network, self.size = settings, network, size
        self.source = Split(source.images.contiguous(), source.labels)  # or each step would copy them all
        self.device = source.images.device
        self.layout = layout.to(self.device, copy=True)  # [B, objects, 6]
        self.loss = load_class(settings.extension("loss"), Loss)()
        start = torch.zeros(1, dtype=torch.float64)
        self.scheduled_names = ["lr", "progress", *self.loss.schedule(start)]
        self.scheduled = self.schedule(start + min(settings.lr, WARM_UP_RATE), start)[0]
        self.training_progress = self.scheduled[1]
        for router in routers_in(network):
            router.training_progress = self.training_progress
        self.scores = torch.zeros(2, device=self.device)  # loss, accuracy
        self.logged: dict[str, Tensor] = {}  # the routers' own numbers

        recipe = load_class(settings.extension("optimiser"), Optimiser)()
        taken = {name: getattr(settings, name) for name in recipe.takes}
        self._backbone_rate = torch.zeros_like(self.scheduled[0])
        self.optimiser = recipe.build(self._parameter_groups(), self.scheduled[0], **taken)
        for parameter in network.parameters():
            self.optimiser.state[parameter].update(recipe.start(parameter))
        self._state_size = sum(map(len, self.optimiser.state.values()))
        # Neither is bound to the step: that cycle would keep its graph and memory until the collector ran.
        self._objective_of: Callable[[Step], tuple[Tensor, Tensor, Extras]] = Step._objective
        self._replay: Callable[[], None] | None = None
        self.compiled = self.graphed = False

    def schedule(self, learning_rates: Tensor, progress: Tensor) -> Tensor:
        """What `scheduled` is to hold at each step, [steps, names]."""
        columns = [learning_rates, progress, *self.loss.schedule(progress).values()]
        return torch.stack(columns, dim=1).float().to(self.device)

    def objective(self) -> tuple[Tensor, Tensor, Extras]:
        return self._objective_of(self)

    def run(self) -> None:
        (self._replay or self.run_eagerly)()

    def run_eagerly(self) -> None:
        loss, accuracy, extras = self.objective()
        loss.backward()
        if self.settings.backbone_lr:
            torch.mul(self.scheduled[0], self.settings.backbone_lr / self.settings.lr, out=self._backbone_rate)
        self.optimiser.step()
        self.optimiser.zero_grad()
        torch.stack([loss.detach(), accuracy], out=self.scores)
        for name in dict(extras.metrics):  # a name that is logged several times in a step gets the mean
            values = torch.stack([value for other, value in extras.metrics if other == name])
            torch.mean(values, dim=0, out=self._slot(name))

    def warm_up(self, compile: bool = False) -> int | None:
        """Build kernels, and on CUDA the graph, leaving weights, optimiser and random streams as they were.

        Returns a step's peak memory: its weights, optimiser state, gradients and activations.
        """
        start = {name: tensor.to("cpu", copy=True) for name, tensor in self.state().items()}
        if self.device.type != "cpu":  # the first step there tries out kernels, with workspaces of their own
            self.run_eagerly()
        if compile:
            self._compile(lambda: self.restore(start))
        transient = peak_bytes(self.run_eagerly, self.device)
        if sum(map(len, self.optimiser.state.values())) != self._state_size:
            raise UserError(f"The optimiser {self.settings.optimiser!r} keeps state that its `start` does not make.")
        if self.device.type == "cuda" and self.settings.path == "tuned":
            self._capture(lambda: self.restore(start))
        self.restore(start)
        synchronize(self.device)
        return None if transient is None else transient + sum(tensor.nbytes for tensor in start.values())

    def release_graph(self) -> None:
        self._replay, self.graphed = None, False

    def state(self) -> dict[str, Tensor]:
        state = {f"network.{name}": tensor for name, tensor in self.network.state_dict().items()}
        for name, parameter in self.network.named_parameters():
            own = self.optimiser.state[parameter].items()
            state |= {f"{self.settings.optimiser}.{name}.{key}": tensor for key, tensor in own}
        state["random.cpu"] = torch.get_rng_state()
        if self.device.type != "cpu":
            state[f"random.{self.device.type}"] = torch.get_device_module(self.device).get_rng_state(self.device)
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        """In place, since a graph holds the addresses of these tensors."""
        for name, tensor in self.state().items():
            if not name.startswith("random."):
                tensor.copy_(state[name])
        torch.set_rng_state(state["random.cpu"])
        if self.device.type != "cpu" and (stream := state.get(f"random.{self.device.type}")) is not None:
            torch.get_device_module(self.device).set_rng_state(stream, self.device)
        self.optimiser.zero_grad()

    def _parameter_groups(self) -> list[Any]:
        """A backbone that is fine-tuned has a rate of its own."""
        if not self.settings.backbone_lr:
            return list(self.network.parameters())
        tuned = {p: None for layer in self.network.modules() if isinstance(layer, Encoder) for p in layer.parameters()}
        others = [parameter for parameter in self.network.parameters() if parameter not in tuned]
        return [{"params": others}, {"params": list(tuned), "lr": self._backbone_rate}]

    def _objective(self) -> tuple[Tensor, Tensor, Extras]:
        settings, network = self.settings, self.network
        scenes, labels = compose(self.source, self.layout, self.size)
        layers = to_pixels(scenes)  # [B, objects, C, H, W]
        images = overlay(jittered(layers, self.layout) if settings.jitter else layers)
        with autocast(self.device, settings.precision), collecting_extras(network) as extras:
            pose, presence = network(images)
            drawn = network.decoder(pose, labels) if network.decoder else None
        loss = self.loss(presence, labels, **dict(zip(self.scheduled_names[2:], self.scheduled[2:], strict=True)))
        if drawn is not None:
            loss = loss + settings.recon_weight * reconstruction_loss(drawn, layers)
        return sum(extras.losses, loss), is_right(presence.detach(), labels).float().mean(), extras

    def _slot(self, name: str) -> Tensor:
        """Made by the first step, which is never part of a graph."""
        if name not in self.logged:
            if not METRIC_NAME.fullmatch(name):
                raise UserError(f"A router cannot log {name!r}: use up to 60 letters, digits, spaces, - and _.")
            self.logged[name] = torch.zeros((), device=self.device)
        return self.logged[name]

    def _compile(self, rewind: Callable[[], None]) -> None:
        try:
            self._objective_of = torch.compile(Step._objective, dynamic=False)
            self.run_eagerly()
            self.compiled = True
        except Exception as error:  # there is no C++ compiler, or the router cannot be traced
            say(f"The step is not compiled, and trains a little more slowly: {describe(error)}")
            self._objective_of = Step._objective
            rewind()

    def _capture(self, rewind: Callable[[], None]) -> None:
        try:
            if not all(getattr(module, "capturable", True) for module in self.network.modules()):
                raise RuntimeError("its router or its backbone sets capturable = False")
            self._replay = capture(self.run_eagerly, rewind, self.scores[0], list(self.network.parameters()))
            self.graphed = True
        except RuntimeError as error:
            say(f"The step cannot be captured in a CUDA graph, and trains more slowly: {describe(error)}")

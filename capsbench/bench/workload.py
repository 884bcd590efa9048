"""One router on one path at one size, ready to be timed."""

from collections.abc import Callable
from contextlib import suppress

import torch

from capsbench.data.dataset import Dataset, Split
from capsbench.data.scenes import to_pixels
from capsbench.data.splits import Splits
from capsbench.extensions.finding import find
from capsbench.kernels.backends import cpu_backend
from capsbench.model.flops import count_flops, measure_flops
from capsbench.model.networks import RoutedNetwork, count_parameters
from capsbench.records.bench import Measurement, Size
from capsbench.records.schema import Execution
from capsbench.routing.router import squash
from capsbench.runs.pretrained import stored_features, use_features
from capsbench.seeds import stream
from capsbench.settings.definition import Settings
from capsbench.settings.resources import data_folder
from capsbench.training.device import autocast
from capsbench.training.graph import capture
from capsbench.training.loop import Training, task_of
from capsbench.training.measuring import peak_bytes
from capsbench.training.progress import Progress

ADAM_BYTES = 28  # a parameter: it reads four numbers and writes three


def random_dataset(size: Size) -> Dataset:
    """Capsules come as `image_size` children of `colours` numbers."""
    count, side = max(size.batch, 2 * size.classes), size.image_size
    images = torch.randint(256, (count, side, side, size.colours), dtype=torch.uint8, generator=stream("bench"))
    like = find("dataset", size.dataset or "mnist")
    if like.declared("input", "") == "capsules":
        images = torch.randn(count, side, size.colours, generator=stream("bench"))
    split = Split(images, torch.arange(count) % size.classes)
    return Dataset(tuple(map(str, range(size.classes))), split, split, objects=like.declared("overlapping", 1))


class Workload:
    """Builds the product's own `Training`, so that what is timed is what `run` does."""

    def __init__(self, settings: Settings, measurement: Measurement, device: torch.device) -> None:
        self.settings, self.measurement, self.device = settings, measurement, device
        splits = Splits(random_dataset(measurement.size), validation=False, crop=None, test_limit=None)
        self.training = Training(settings, splits, device, Progress())
        step, network = self.training.step, self.training.network
        if settings.is_frozen:
            use_features(network, stored_features(settings, splits.dataset, data_folder(), device, lambda: None))
        self.flops = count_flops(settings, task_of(splits))
        measurement.flops = measure_flops(settings, task_of(splits))
        self.images = to_pixels(splits.train.images[: settings.batch_size]).to(device)

        with cpu_backend() as (_, used):
            measurement.peak_memory_bytes = step.warm_up(compile=measurement.path == "compiled")
        self.work: dict[str, Callable[[], object]] = {"step": step.run, "inference": self._infer}
        if isinstance(network, RoutedNetwork):
            self.router, shape = network.router, network.router.shape
            self.u = squash(torch.randn(settings.batch_size, shape.children, shape.in_dim, device=device))
            self.u, self.loss = self.u.requires_grad_(), torch.zeros((), device=device)
            measurement.router_memory_bytes = peak_bytes(self._route, device)
            self.work["router"] = self._route
        measurement.execution = Execution(kernels=sorted(used), cuda_graph=step.graphed, compiled=step.compiled)

    def graph_router(self) -> None:
        """In place of the step's graph, which has been timed by now, since only so many can be alive."""
        if self.training.step.graphed and "router" in self.work:
            self.training.step.release_graph()
            with suppress(RuntimeError):  # a router that draws random numbers cannot prove its replay
                self.work["router"] = capture(self._route, lambda: None, self.loss)

    def floors(self, matmul_rate: float, copy_rate: float) -> dict[str, float]:
        floors = {name: self.settings.batch_size * flops / matmul_rate for name, flops in self.flops._asdict().items()}
        floors["step"] += ADAM_BYTES * count_parameters(self.training.network) / copy_rate
        return floors

    def _infer(self) -> None:
        with torch.no_grad(), autocast(self.device, self.settings.precision):
            self.training.network(self.images)

    def _route(self) -> None:
        with autocast(self.device, self.settings.precision):
            pose, presence = self.router(self.u)
        loss = pose.square().sum() + presence.sum()
        torch.autograd.grad(loss, [self.u, *self.router.parameters()], allow_unused=True)
        self.loss.copy_(loss.detach())

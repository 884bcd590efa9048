"""The training loop, advanced a second or so at a time so that its caller can save, show or stop it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from capsbench.data.scenes import as_scenes, balanced, draw_layout, overlay, to_pixels
from capsbench.data.splits import Splits
from capsbench.model.networks import Task, build_network, place
from capsbench.routing.calibration import calibrate
from capsbench.seeds import derive_seed, stream
from capsbench.settings.definition import Settings
from capsbench.training.device import require_gradients_of_cpu, seed_device
from capsbench.training.evaluation import Evaluator
from capsbench.training.measuring import synchronize
from capsbench.training.progress import Curve, Epoch, Matched, Progress
from capsbench.training.schedule import Schedule
from capsbench.training.step import Step

CURVE_POINTS = 40
CALIBRATION_IMAGES = 32


class NotFinite(Exception):
    pass


def task_of(splits: Splits) -> Task:
    return Task((splits.colours, *splits.size), len(splits.dataset.classes))


class Training:
    """`progress` and `state()` together hold all that is needed to resume."""

    def __init__(
        self,
        settings: Settings,
        splits: Splits,
        device: torch.device,
        progress: Progress,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.settings, self.splits, self.device, self.progress = settings, splits, device, progress
        self.schedule = Schedule(len(splits.train.labels), settings.batch_size, settings.epochs, settings.max_steps)
        progress.total_steps = self.schedule.total_steps
        if (unfamiliar := splits.dataset.unfamiliar) and unfamiliar.matched_accuracy and not progress.matched:
            progress.matched = Matched(mark=unfamiliar.matched_accuracy)

        self.network = build_network(settings, task_of(splits))
        if settings.standardise == "dataset":
            for buffer, value in zip(self.network.standardise.buffers(), splits.statistics, strict=True):
                buffer.copy_(value.view_as(buffer))
        if self.network.is_calibrated(settings.capsule_layers):
            calibrate(self.network, self._few_images())
        place(self.network, device)
        if device.type == "mps":
            require_gradients_of_cpu(self.network, self._few_images())
        seed_device(device, derive_seed(settings.seed, "dropout"))

        self._layouts = self._epoch_layouts(0)
        self._layouts_epoch = 0
        self._scores = torch.zeros(progress.total_steps, 2, device=device)  # each step's loss and accuracy
        self.step = Step(settings, self.network, splits.train.to(device), splits.size, self._layouts[0])
        rates = self.schedule.learning_rates(settings.lr, settings.schedule)
        self._scheduled = self.step.schedule(rates, self.schedule.progress())
        self._logged: dict[str, Tensor] = defaultdict(partial(torch.full_like, self._scores[:, 0], torch.nan))
        batch = self.schedule.batch * (1 if device.type == "cpu" else 4)
        self.evaluator = Evaluator(self.network, device, settings.precision, batch, check_stop)

    @property
    def finished(self) -> bool:
        return bool(self.progress.history) and self.progress.history[-1].step == self.progress.total_steps

    def advance(self, seconds: float = 1.0) -> None:
        """Train until the time or the epoch is over; or, if the epoch is over, validate."""
        epoch = len(self.progress.history)
        first = epoch * self.schedule.epoch_steps
        end = min(first + self.schedule.epoch_steps, self.progress.total_steps)
        if self.progress.step == end:
            self._close_epoch(epoch + 1, first, end)
            return
        if self._layouts_epoch != epoch:
            self._layouts, self._layouts_epoch = self._epoch_layouts(epoch), epoch
        start = time.perf_counter()
        for step in range(self.progress.step, min(end, self.progress.step + self._steps_to_queue(seconds))):
            self.step.layout.copy_(self._layouts[step - first])
            self.step.scheduled.copy_(self._scheduled[step])
            self.step.run()
            self._scores[step].copy_(self.step.scores)
            for name, value in self.step.logged.items():
                self._logged[name][step].copy_(value)
            self.progress.step = step + 1
            if time.perf_counter() - start > seconds:
                break
        synchronize(self.device)
        self.progress.train_seconds += time.perf_counter() - start
        self._extend_curves()

    def state(self) -> dict[str, Tensor]:
        return self.step.state() | {"scores": self._scores} | {f"logged.{k}": v for k, v in self._logged.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.step.restore(state)
        self._scores.copy_(state["scores"])
        for name in (name for name in state if name.startswith("logged.")):
            self._logged[name.removeprefix("logged.")].copy_(state[name])
        self.step.training_progress.fill_(self.progress.step / self.progress.total_steps)

    def _few_images(self) -> Tensor:
        return overlay(to_pixels(self.splits.training_scenes(CALIBRATION_IMAGES).images))

    def _steps_to_queue(self, seconds: float) -> int:
        """A GPU's steps are queued far faster than they run, and a stop must wait for all of them."""
        if self.device.type == "cpu":
            return self.progress.total_steps
        return 1 + int(seconds * self.progress.step / max(self.progress.train_seconds, 1e-9))

    def _epoch_layouts(self, epoch: int) -> Tensor:
        """[steps, B, objects, 6]. The last batch is filled up from the start of the order."""
        settings, splits, schedule = self.settings, self.splits, self.schedule
        generator = stream(settings.seed, "epoch", epoch)
        order = torch.randperm(len(splits.train.labels), generator=generator)
        order = balanced(order, as_scenes(splits.train).labels[:, 0], generator) if settings.balance else order
        order = order.repeat(2)[: schedule.epoch_steps * schedule.batch]
        objects = splits.dataset.objects
        layout = draw_layout(splits.train, order, splits.size, objects, generator, settings.shift, settings.flip)
        return layout.unflatten(0, (-1, schedule.batch)).to(self.device)

    def _extend_curves(self) -> None:
        progress, width = self.progress, math.ceil(self.progress.total_steps / CURVE_POINTS)
        start = len(progress.loss_curve) * width
        losses = self._scores[start : progress.step, 0].cpu()
        if not losses.isfinite().all():
            raise NotFinite(f"The loss was not finite at step {start + int(losses.isfinite().byte().argmin()) + 1}.")

        def points(values: Tensor) -> Curve:
            means = [window.double().mean().item() for window in values[: len(values) // width * width].view(-1, width)]
            return [(start + width * number, mean) for number, mean in enumerate(means, 1) if math.isfinite(mean)]

        progress.loss_curve += points(losses)
        for name, values in self._logged.items():
            progress.router_curves.setdefault(name, []).extend(points(values[start : progress.step].cpu()))

    def _close_epoch(self, epoch: int, first: int, end: int) -> None:
        self.step.training_progress.fill_(end / self.progress.total_steps)
        validation = self.splits.validation
        accuracy = self.evaluator.score(validation).accuracy if validation else None
        matched = self.progress.matched
        if matched and not matched.reached and (accuracy or 0) >= matched.mark:
            unfamiliar = self.evaluator.score(self.splits.test).accuracy
            self.progress.matched = Matched(mark=matched.mark, reached=True, epoch=epoch, affine_accuracy=unfamiliar)
        loss, train_accuracy = self._scores[first:end].cpu().double().mean(0).tolist()
        scheduled = dict(zip(self.step.scheduled_names, self._scheduled[end - 1].tolist(), strict=True))
        self.progress.history.append(
            Epoch(
                epoch=epoch,
                step=end,
                lr=scheduled["lr"],
                train_loss=loss,
                train_accuracy=train_accuracy,
                validation_accuracy=accuracy,
                spread_margin=scheduled.get("spread_margin"),
            )
        )

"""The checks behind `capsbench check`. Each one's docstring is its title."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple, get_args, get_origin

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from capsbench.console import stderr
from capsbench.errors import NotApplicable, describe
from capsbench.extensions.finding import Extension, find
from capsbench.model.losses import margin_loss
from capsbench.model.networks import RoutedNetwork, Task, build_network
from capsbench.routing.registry import check_options, router_class
from capsbench.routing.router import Router, Shape, collecting_extras, squash
from capsbench.routing.votes import Votes
from capsbench.runs.prepare import identified
from capsbench.runs.resolve import resolve
from capsbench.runs.run import run
from capsbench.runs.runtime import Runtime
from capsbench.settings.choices import as_options
from capsbench.settings.definition import Settings
from capsbench.stop import Stop

# All sizes differ, so that axes can be told apart.
SHAPE = Shape(children=24, parents=5, in_dim=8, out_dim=16, types=2, grid=(3, 4))
OVERFITTING_STEPS = 600


class Fault(Exception):
    pass


class Outcome(NamedTuple):
    title: str
    verdict: str  # ok, FAIL or n/a
    reason: str = ""


@dataclass
class Subject:
    file: Extension
    options: dict[str, Any]

    def fresh(self, shape: Shape = SHAPE, **changes: Any) -> Router:
        torch.manual_seed(0)
        kind = router_class(self.file)
        return kind(shape, check_options(self.file.name, kind, self.options | changes))

    def perturbed(self, shape: Shape = SHAPE, **changes: Any) -> Router:
        """With parameters away from their start, where routing has a visible effect."""
        router = self.fresh(shape, **changes).eval()
        with torch.no_grad():
            router.weight.normal_(std=0.3)
            for parameter in router.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        return router


def run_checks(reference: str, options: dict[str, Any]) -> Iterator[Outcome]:
    file = find("router", reference)
    options = router_class(file).recipe | options  # the form that runs start from
    check_options(file.name, router_class(file), options)
    for check in CHECKS:
        title = check.__doc__ or check.__name__
        try:
            check(Subject(file, options))
            yield Outcome(title, "ok")
        except NotApplicable as reason:
            yield Outcome(title, "n/a", str(reason))
        except Fault as fault:
            yield Outcome(title, "FAIL", str(fault))
        except Exception as error:
            advice = (
                " If it needs a grid, set needs_grid = True." if check is shapes and "'NoneType'" in str(error) else ""
            )
            yield Outcome(title, "FAIL", f"It raised {describe(error)}{advice}")


def shapes(subject: Subject) -> None:
    """Shapes, for a batch of one and for any number of children and classes"""
    other = Shape(33, 26, 8, 16, grid=(11, 3) if router_class(subject.file).needs_grid else None)
    for batch, shape in ((1, SHAPE), (3, SHAPE), (2, other)):
        pose, presence = subject.fresh(shape)(_children(batch, shape))
        if (pose.shape, presence.shape) != ((batch, shape.parents, 16), (batch, shape.parents)):
            raise Fault(
                f"For {batch} of {shape.parents} classes, pose is {list(pose.shape)} and presence "
                f"{list(presence.shape)}, not [B, J, D] and [B, J]. A bare squeeze() drops a batch of one."
            )
        (pose.sum() + presence.sum()).backward()


def presence_range(subject: Subject) -> None:
    """Presence lies between 0 and 1"""
    router = subject.perturbed()
    router.weight.data *= 5
    presence = router(_children(8)).presence
    if not 0 <= presence.min() <= presence.max() <= 1 + 1e-6:
        raise Fault(f"It spans {presence.min():.3g} to {presence.max():.3g}. Squash the pose, or use a sigmoid.")


def batch_independence(subject: Subject) -> None:
    """An image's output depends on no other image, and on no earlier call"""
    router, u = subject.perturbed(), _children(8)
    first, alone, again = router(u), router(u[:1]), router(u)
    if not all(map(_close, first, again)):
        raise Fault("The same batch gave two outputs. Start the routing logits afresh in each call.")
    if not all(_close(together[:1], single) for together, single in zip(first, alone, strict=True)):
        raise Fault("An image alone and among 7 others differs. Some sum, mean or softmax runs over the batch.")


def finite(subject: Subject) -> None:
    """Values and gradients are finite for zero input and for identical votes"""
    for case, u in (
        ("zero input", 0 * _children(2)),
        ("identical votes", _children(2)[:, :1].expand(-1, SHAPE.children, -1)),
    ):
        router = subject.fresh()
        router.weight.data[:] = router.weight.data[0].clone()
        if not all(tensor.isfinite().all() for tensor in _outputs_and_gradients(router, u)):
            raise Fault(f"NaN or infinity for {case}. Look for a square root, log or division at zero.")


def gradients(subject: Subject) -> None:
    """Gradients match finite differences in float64"""
    if subject.options.get("detach"):
        raise NotApplicable("The couplings are detached on purpose.")
    small = Shape(4, 3, 8, 16, 2, (1, 2))  # since a failure is redone number by number
    router = subject.perturbed(small).double()
    names, parameters = zip(*router.named_parameters(), strict=True)

    def route(u: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.func.functional_call(router, dict(zip(names, values, strict=True)), u))

    inputs = (_children(2, router.shape).double().requires_grad_(), *parameters)
    if not torch.autograd.gradcheck(route, inputs, atol=1e-7, rtol=1e-4, fast_mode=True, raise_exception=False):
        raise Fault("Part of the routing is cut off from the gradient, by detach(), .data or no_grad().")


def couplings(subject: Subject) -> None:
    """Couplings sum to 1 over the classes, or as the router declares"""
    softmax_sizes, totals = [], []

    class Softmaxes(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if getattr(func, "__name__", "") in ("softmax", "log_softmax"):
                softmax_sizes.append(args[0].shape[args[1] if len(args) > 1 else kwargs["dim"]])
            return func(*args, **kwargs)

    class Watched(Votes):
        def weighted(self, c: Tensor) -> Tensor:
            totals.extend([c.sum(2 if router.normalised_over == "parents" else 1)] if c.dim() == 3 else [])
            return super().weighted(c)

    router = subject.fresh(zero_logit=False)
    if router.normalised_over is None:
        raise NotApplicable("It declares that they are normalised in a way of its own.")
    with Softmaxes():
        router.route_with(Watched, _children(3))
    otherwise = "If that is meant, set normalised_over on the class."
    if router.normalised_over == "parents" and SHAPE.children in softmax_sizes:
        raise Fault(f"A softmax runs over the children, and votes.couple runs it over the classes. {otherwise}")
    if not softmax_sizes and not totals:
        raise NotApplicable("It computes no couplings from the image.")
    if wrong := [total for total in totals if not _close(total, torch.ones_like(total))]:
        raise Fault(f"Those given to votes.weighted sum to {wrong[0].min():.3g} to {wrong[0].max():.3g}. {otherwise}")


def paths_agree(subject: Subject) -> None:
    """The tuned and the plain path give the same outputs and gradients"""
    router, u = subject.perturbed().double(), _children(64).double()  # a few would take stored votes on either
    tuned = _outputs_and_gradients(router, u)
    router.votes_type = Votes
    if not all(map(_close, tuned, _outputs_and_gradients(router, u))):
        raise Fault("They differ. The router may keep state between calls, or change the votes in place.")


def padding(subject: Subject) -> None:
    """Under a shared W, a set gives the same alone as it does padded and masked"""
    router, u = subject.perturbed(shared_weights=True).double(), _children(3).double()
    lengths = torch.tensor([[SHAPE.children], [14], [2]])
    padded = router(u, mask=torch.arange(SHAPE.children) < lengths)
    for row, length in enumerate(lengths):
        if not all(_close(a[row], b[0]) for a, b in zip(padded, router(u[row, None, :length]), strict=True)):
            raise Fault("They differ. With takes_mask = True, a sum or softmax over the children must heed votes.mask.")


def options_matter(subject: Subject) -> None:
    """Each of its options changes an output, the loss or a gradient"""
    defaults = Subject(subject.file, {})
    before, options = _behaviour(defaults), defaults.fresh().options
    for name in sorted(type(options).model_fields.keys() - Router.Options.model_fields.keys()):
        for changed in _other_values(options, name):
            try:
                after = _behaviour(Subject(subject.file, {name: changed}))
            except ValueError:  # out of the option's range
                continue
            if len(before) == len(after) and all(map(torch.equal, before, after)):
                value = getattr(options, name)
                raise Fault(f"{name}={changed} gives the same as {name}={value}: the option is accepted and ignored.")
            break


def overfits(subject: Subject) -> None:
    """A small CapsNet learns 16 images of 8 classes, and 52 of 26, by heart"""
    _, name, source, _ = subject.file
    network_settings: dict[str, Any] = {"channels": 16, "types": 8, "recon_weight": 0, "read_out": "learned"}
    settings = Settings(router=name, router_source=source, options=subject.options, **network_settings)
    for classes in (8, 26):
        torch.manual_seed(0)
        images = F.interpolate(torch.rand(2 * classes, 1, 5, 5).round(), size=20)
        labels = torch.arange(classes).repeat(2)
        network = build_network(settings, Task((1, 20, 20), classes))
        assert isinstance(network, RoutedNetwork)
        optimiser = torch.optim.Adam(network.parameters(), lr=3e-3)
        for step in range(OVERFITTING_STEPS):
            network.router.training_progress.fill_(step / OVERFITTING_STEPS)
            with collecting_extras(network) as extras:
                presence = network(images).presence
            if (right := int((presence.argmax(1) == labels).sum())) == len(labels):
                break
            optimiser.zero_grad()
            sum(extras.losses, margin_loss(presence, labels)).backward()
            optimiser.step()
        else:
            raise Fault(f"In the end {right} of {len(labels)} are right. Does presence depend on the votes?")


def whole_run(subject: Subject) -> None:
    """A run trains it, and can count its FLOPs and watch its couplings"""
    tiny = {"dataset": "digits", "preset": "quick", "channels": 8, "types": 2, "batch_size": 16, "test_limit": 20}
    settings = resolve(tiny | {"router": subject.file, "max_steps": 2} | as_options(subject.options))
    with TemporaryDirectory() as folder, stderr.capture() as said:
        run(identified(settings, Path(folder), Path(folder)), Runtime(Path(folder), Path(folder), "cpu"), Stop())
    if "could not measure" in (text := " ".join(said.get().split())):
        raise Fault(text)


CHECKS: list[Callable[[Subject], None]] = [
    shapes,
    presence_range,
    batch_independence,
    finite,
    gradients,
    couplings,
    paths_agree,
    padding,
    options_matter,
    overfits,
    whole_run,
]


def _children(batch: int, shape: Shape = SHAPE) -> Tensor:
    return squash(torch.randn(batch, shape.children, shape.in_dim, generator=torch.Generator().manual_seed(1)))


def _outputs_and_gradients(router: Router, u: Tensor) -> list[Tensor]:
    u = u.clone().requires_grad_()
    with collecting_extras(router) as extras:
        pose, presence = router(u)
    loss = sum(extras.losses, pose.sin().sum() + presence.square().sum())
    return [pose, presence, loss, *torch.autograd.grad(loss, [u, *router.parameters()], materialize_grads=True)]


def _behaviour(subject: Subject) -> list[Tensor]:
    """Its start; and in and out of training, early and late, and always with the same random draws."""
    found: list[Tensor] = list(subject.fresh().parameters())
    router, u = subject.perturbed(), _children(3).double()
    for is_training, progress in ((True, 0), (True, 0.05), (True, 0.4), (True, 0.8), (False, 1)):
        torch.manual_seed(0)
        router.double().train(is_training).training_progress.fill_(progress)
        found += _outputs_and_gradients(router, u)
    return found


def _other_values(options: Router.Options, name: str) -> list[Any]:
    value, kind = getattr(options, name), type(options).model_fields[name].annotation
    if get_origin(kind) is Literal:
        return [other for other in get_args(kind) if other != value]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int) and kind is not float:
        return [value + 1, value - 1]
    return [value / 2 or 0.1, 2 * value] if isinstance(value, int | float) else []


def _close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5)

"""Pictures of a data set, and of what one trained network does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import seaborn as sns
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix
from torch import Tensor

from capsbench.data.dataset import Split
from capsbench.data.images import as_rgb
from capsbench.data.scenes import overlay, to_pixels
from capsbench.model.networks import Network
from capsbench.probes.results import COLOUR_REACH
from capsbench.probes.routes import Routes, watch_routes
from capsbench.training.evaluation import Scores, predicted

SHOWN = 10  # images, and classes in the coupling map
ROWS = 6  # of the pose sweep and the coupling map
NUDGES = torch.linspace(-0.25, 0.25, 11)  # those of Sabour et al.
SHEET_CLASSES = 40
INKS = torch.tensor([[1.0, 0.45, 0.0], [0.0, 0.55, 1.0]])  # orange and blue, which add up to white


class Shown(NamedTuple):
    """The images that are drawn."""

    layers: Tensor  # [N, objects, C, H, W]
    labels: Tensor | None  # [N, objects], unless they are a user's own


@torch.no_grad()
def draw(
    network: Network, shown: Shown, objects: int, classes: list[str], dimensions: Sequence[int]
) -> dict[str, Figure]:
    """Those figures that the network has the parts for. `dimensions` of the pose are swept, or else the strongest."""
    images, figures = overlay(shown.layers), {}
    pose, presence = network(images)
    guesses = predicted(presence, objects)
    if shown.labels is not None:
        guesses = _paired(guesses, shown.labels.to(guesses.device))
    if network.decoder:
        figures["reconstructions"] = _reconstructions(shown, network.decoder(pose, guesses), guesses, classes)
        figures["pose-sweep"] = _pose_sweep(network, pose[:ROWS], guesses[:ROWS, 0], classes, dimensions)
    if routes := watch_routes(network, images[:ROWS]):
        figures["couplings"] = _couplings(images[:ROWS].cpu(), routes, classes)
    return figures


def confusion(scores: Scores, classes: list[str]) -> Figure:
    labels = scores.labels
    guesses = _paired(predicted(scores.presence, labels.shape[1]), labels)
    counts = confusion_matrix(labels.flatten(), guesses.flatten(), labels=range(len(classes)))
    figure = _figure(f"Confusion on {len(labels):,} test images", 8, 7)
    axes = figure.subplots()
    names = classes if len(classes) <= 40 else "auto"
    sns.heatmap(counts, annot=len(classes) <= 15, fmt="d", cmap="Blues", xticklabels=names, yticklabels=names, ax=axes)
    axes.set(xlabel="Predicted class", ylabel="True class")
    return figure


def sample_sheet(train: Split, classes: Sequence[str], title: str) -> Figure:
    """A row of training images for each class."""
    grid = torch.ones(min(len(classes), SHEET_CLASSES), SHOWN, *to_pixels(train.images[:1]).shape[1:])
    for label, row in enumerate(grid):
        images = train.take(train.labels == label).sample(SHOWN).images
        row[: len(images)] = to_pixels(images)
    figure = _figure(title, 8, 0.8 + 0.65 * len(grid))
    _show_grid(figure.subplots(), grid, [name[:24] for name in classes[: len(grid)]], [])
    return figure


def _figure(title: str, width: float, height: float) -> Figure:
    figure = Figure(figsize=(max(width, 6), height), layout="constrained")
    figure.suptitle(title)
    return figure


def _show_grid(axes: Axes, grid: Tensor, rows: list[str], columns: list[str]) -> None:
    """[rows, columns, C, H, W] as one labelled picture."""
    framed = torch.nn.functional.pad(as_rgb(grid.float().cpu()), (1, 1, 1, 1), value=1)
    axes.imshow(framed.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).numpy(), interpolation="none")
    axes.set_yticks((np.arange(len(rows)) + 0.5) * framed.shape[3], rows)
    axes.set_xticks((np.arange(len(columns)) + 0.5) * framed.shape[4], columns)
    axes.grid(False)
    axes.set_frame_on(False)


def _paired(guesses: Tensor, labels: Tensor) -> Tensor:
    """In an order that puts each right guess in its label's place."""
    matches = (guesses[:, None] == labels[..., None]).float()  # [N, label, guess]
    places = torch.where(matches.any(1), matches.argmax(1), -1)
    free = matches.any(2).byte().argsort(dim=1, stable=True)  # the unmatched places first
    places = torch.where(places >= 0, places, free.gather(1, ((places < 0).cumsum(1) - 1).clamp(min=0)))
    return torch.empty_like(guesses).scatter_(1, places, guesses)


def _reconstructions(shown: Shown, drawn: Tensor, guesses: Tensor, classes: list[str]) -> Figure:
    lines = {"true": shown.labels, "predicted": guesses}
    texts = [
        [", ".join(classes[c][:12] for c in row) for row in own.tolist()] for own in lines.values() if own is not None
    ]
    rows = {"input": as_rgb(overlay(shown.layers)), "decoded": as_rgb(drawn[:, 0])}
    if drawn.shape[1] == len(INKS):  # each object in its own colour
        inked = drawn.mean(2, keepdim=True) * INKS.to(drawn)[:, :, None, None]
        rows |= {"decoded": inked.sum(1).clamp(max=1), "first": inked[:, 0], "second": inked[:, 1]}
    figure = _figure("Inputs and their reconstructions", 1 + 0.8 * len(drawn), 1.5 + 0.8 * len(rows))
    _show_grid(
        axes := figure.subplots(),
        torch.stack(list(rows.values())),
        list(rows),
        list(map("\n".join, zip(*texts, strict=True))),
    )
    axes.set_xlabel("The true class, above the predicted one" if shown.labels is not None else "The predicted class")
    return figure


def _pose_sweep(network: Network, pose: Tensor, labels: Tensor, classes: list[str], wanted: Sequence[int]) -> Figure:
    """Of one image, its strongest dimensions. Of several, the strongest of each that no image above has shown."""
    assert network.decoder
    nudges = (NUDGES[:, None] * torch.eye(pose.shape[2])[:, None]).to(pose)
    rows: dict[tuple[int, int, int], Tensor] = {}  # by image, class and dimension
    for number, (own, label) in enumerate(zip(pose, labels.tolist(), strict=True)):
        poses = own.repeat(*nudges.shape[:2], 1, 1)  # [D, nudges, J, D]
        poses[:, :, label] += nudges
        drawn = network.decoder(poses.flatten(0, 1), labels[number].expand(poses.shape[:2].numel(), 1))
        drawn = drawn[:, 0].unflatten(0, poses.shape[:2])
        ranked = (drawn[:, 0] - drawn[:, -1]).abs().flatten(1).mean(1).argsort(descending=True).tolist()
        unseen = [dimension for dimension in ranked if (label, dimension) not in {key[1:] for key in rows}]
        chosen = wanted or unseen[: ROWS if len(pose) == 1 else 1]
        rows |= {(number, label, dimension): drawn[dimension] for dimension in chosen}
    which = "" if wanted else ", those with the most effect"
    figure = _figure(f"A pose, changed one dimension at a time{which}", 8, 1.1 + 0.6 * len(rows))
    names = [f"{classes[label][:12]}, dimension {dimension}" for _, label, dimension in rows]
    _show_grid(
        axes := figure.subplots(),
        torch.stack(list(rows.values())),
        names,
        [f"{n:.2f}" for n in NUDGES.round(decimals=2) + 0],
    )
    axes.set_xlabel("Added to the dimension")
    return figure


def _couplings(images: Tensor, routes: Routes, classes: list[str]) -> Figure:
    """For capsules, which have no picture, a map of children against classes."""
    maps, scale = routes.maps()[-1], {"cmap": "RdBu_r", "norm": LogNorm(1 / COLOUR_REACH, COLOUR_REACH, clip=True)}
    if images.dim() < 4:
        figure = _figure("Couplings of the last pass, by child and class", 9, 1 + 1.6 * (len(maps) + 1) // 2)
        grid = figure.subplots(
            (len(maps) + 1) // 2, 2, squeeze=False, subplot_kw={"xlabel": "Child", "ylabel": "Class"}
        )
        for axes, values in zip(grid.flat, maps, strict=False):
            shown = axes.imshow(values.flatten(1).numpy(), aspect="auto", **scale)
            axes.grid(False)
    else:
        parents = routes.presence.amax(0).topk(min(SHOWN, len(classes))).indices.sort().values.tolist()
        figure = _figure(
            "Couplings of the last pass, by place and class", 2.2 + 0.8 * len(parents), 1 + 0.8 * max(2, len(maps))
        )
        grid = figure.subplots(len(maps), 1 + len(parents), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
        for row, image, own in zip(grid, images, maps, strict=True):
            row[0].imshow(as_rgb(image).permute(1, 2, 0).numpy())
            for axes, values in zip(row[1:], own[parents], strict=True):
                shown = axes.imshow(values.numpy(), **scale)
        for axes, name in zip(grid[0], ["input", *(classes[parent] for parent in parents)], strict=True):
            axes.set_title(name[:12])
    bar = figure.colorbar(shown, ax=grid, label="As a multiple of the uniform coupling")
    bar.set_ticks(ticks := [COLOUR_REACH**power for power in (-1, -0.5, 0, 0.5, 1)], labels=[f"{t:g}" for t in ticks])
    bar.minorticks_off()
    return figure

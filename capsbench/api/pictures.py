"""Seeing what a trained network does: the papers' pictures, and the routing explorer."""

from collections.abc import Sequence
from pathlib import Path

import torch

from capsbench.console import progress_bar, say
from capsbench.data.scenes import to_pixels
from capsbench.errors import UserError, unknown
from capsbench.files import make_writable_folder, write_atomically
from capsbench.probes import pictures
from capsbench.probes.routes import routed_examples
from capsbench.records.folders import DEFAULT_RESULTS_DIR, EXAMPLE, NO_RUNS, RunFolder, find_model, read_runs
from capsbench.records.schema import Couplings, Record
from capsbench.report.explorer import explorer_page
from capsbench.report.style import house_style, saved
from capsbench.runs.prepare import prepare
from capsbench.runs.resolve import own_settings
from capsbench.runs.scoring import store_couplings
from capsbench.runs.trained import TrainedModel
from capsbench.settings.definition import POSE_DIM
from capsbench.settings.resources import data_folder
from capsbench.training.device import configured, find_device
from capsbench.training.evaluation import Evaluator, Scores, is_right

SCORED_IMAGES = 10_000
MOST_OWN_IMAGES = 50
EXPLORER = "explorer.html"


def inspect(
    run: str | Path,
    results_dir: str | Path = DEFAULT_RESULTS_DIR,
    *,
    out: str | Path | None = None,
    images: Sequence[int | str | Path] = (),
    classes: Sequence[str] = (),
    dimensions: Sequence[int] = (),
    mistakes: bool = False,
    data_dir: str | Path | None = None,
    dataset: Path | None = None,
    device: object = None,
    trust_source: bool = False,
) -> list[Path]:
    """Draw reconstructions, poses, couplings and confusion, as far as the network has them, as PNG and PDF.

    `images` are files, or numbers among the run's test images. Without them, test images are chosen from `classes`.
    """
    (folder, record), found = find_model(run, Path(results_dir)), find_device(device)
    images = [Path(image) if isinstance(image, str) else image for image in images]
    model = TrainedModel(folder, record, trust_source).to(found)
    files = [x for x in images if isinstance(x, Path)]
    _check_choice(model, images, classes, dimensions, mistakes)
    out = Path(out or ("inspect" if run == EXAMPLE else folder.path / "inspect"))
    figures = {}
    with configured(found), house_style(for_slides=True):
        if files:
            shown = pictures.Shown(model.preprocess(files)[:, None], None)
        else:
            test = prepare(own_settings(record, trust_source, dataset), data_folder(data_dir)).test
            scored = test.sample(SCORED_IMAGES)
            scores = Evaluator(model.network, found).score(scored)
            figures["confusion"] = pictures.confusion(scores, model.classes)
            if outside := [number for number in images if number not in range(len(test.labels))]:
                raise UserError(f"There is no test image {outside[0]}. They run from 0 to {len(test.labels) - 1}.")
            few = test.take(torch.tensor(images)) if images else scored.take(_choose(scores, model, classes, mistakes))
            shown = pictures.Shown(to_pixels(few.images).to(found), few.labels)
        objects = model.data.objects if shown.labels is None else shown.labels.shape[1]
        figures |= pictures.draw(model.network, shown, objects, model.classes, dimensions)
        if not figures:
            raise UserError(
                "This network has neither a decoder nor couplings, so there is nothing to draw of an image."
            )
        make_writable_folder(out)
        for name, figure in figures.items():
            figure.supxlabel(record.title, fontsize="x-small", color="dimgrey", wrap=True)
            for suffix, content in saved(figure).items():
                write_atomically(out / f"{name}.{suffix}", content)
    return [out / f"{name}.png" for name in figures]


def explore(
    runs: Sequence[str | Path] = (),
    results_dir: str | Path = DEFAULT_RESULTS_DIR,
    out: str | Path = EXPLORER,
    *,
    images: Sequence[str | Path] = (),
    data_dir: str | Path | None = None,
    dataset: Path | None = None,
    trust_source: bool = False,
) -> Path:
    """Write the routing explorer as one page: of these runs, or of one seed of each.

    Couplings that a run lacks are worked out from its weights, and stored. `images` take the test images' place.
    """
    results_dir, out = Path(results_dir), Path(out, EXPLORER) if Path(out).is_dir() else Path(out)
    if len(images) > MOST_OWN_IMAGES:
        raise UserError(f"The explorer takes at most {MOST_OWN_IMAGES} images, not {len(images):,}.")

    def couplings_of(folder: RunFolder, record: Record) -> Couplings | None:
        if (stored := folder.read_couplings(record)) and not images:
            return stored
        model = TrainedModel(folder, record, trust_source)
        if images:
            examples = routed_examples(model.network, model.preprocess(images), model.data.objects)
            return Couplings(weights_sha256=str(record.weights_sha256), examples=examples) if examples else None
        splits = prepare(own_settings(record, trust_source, dataset), data_folder(data_dir))
        store_couplings(folder, record, Evaluator(model.network, torch.device("cpu")), splits)
        return folder.read_couplings(record)

    chosen = [find_model(run, results_dir) for run in runs] or _first_seeds(results_dir, bool(images))
    shown = []
    with progress_bar() as bar:
        for folder, record in bar.track(chosen, description="Routing"):
            if couplings := couplings_of(folder, record):
                shown.append((record, couplings))
            else:
                say(f"{record.title} is left out, since it shows no couplings.")
    if not shown:
        raise UserError("No run has couplings to show.")
    make_writable_folder(out.parent)
    write_atomically(out, explorer_page(shown).encode())
    return out


def _first_seeds(results_dir: Path, needs_weights: bool) -> list[tuple[RunFolder, Record]]:
    if not (found := read_runs(results_dir)[0]):
        raise UserError(f"{NO_RUNS.format(results_dir)}\nOr, for the model that ships: capsbench explore {EXAMPLE}")
    firsts: dict[str, tuple[RunFolder, Record]] = {}
    for folder, record in sorted(found.items(), key=lambda run: run[1].settings.seed):
        is_there = folder.weights.exists() or (folder.couplings.exists() and not needs_weights)
        if is_there and record.status == "done" and record.settings.has_router and not record.settings.is_tuning:
            firsts.setdefault(record.settings.model_copy(update={"seed": 0}).run_id, (folder, record))
    return list(firsts.values())


def _check_choice(
    model: TrainedModel, images: Sequence[object], classes: Sequence[str], dimensions: Sequence[int], mistakes: bool
) -> None:
    if images and (classes or mistakes):
        raise UserError("--image names the images, so it takes no --class or --mistakes.")
    if len({isinstance(image, Path) for image in images}) > 1 or len(images) > pictures.SHOWN:
        raise UserError(f"--image takes up to {pictures.SHOWN} files, or as many numbers of test images.")
    if others := [name for name in classes if name not in model.classes]:
        raise unknown("class", others[0], model.classes)
    if dimensions and not model.network.decoder:
        raise UserError("--dimension needs a decoder, and this network has none.")
    if outside := [dimension for dimension in dimensions if dimension not in range(POSE_DIM)]:
        raise UserError(f"There is no dimension {outside[0]}. They run from 0 to {POSE_DIM - 1}.")


def _choose(scores: Scores, model: TrainedModel, classes: Sequence[str], mistakes: bool) -> torch.Tensor:
    """The first test images that fit, taking the classes in turn."""
    wanted = torch.tensor([name in (classes or model.classes) for name in model.classes])
    fits = wanted[scores.labels].any(1) & (~is_right(scores.presence, scores.labels) if mistakes else True)
    if not len(numbers := fits.nonzero()[:, 0]):
        raise UserError(f"There is no such {'mistake' if mistakes else 'image'} among {len(fits):,} test images.")
    labels = scores.labels[numbers, 0]
    turns = torch.nn.functional.one_hot(labels).cumsum(0).gather(1, labels[:, None])[:, 0]
    return numbers[(turns * len(wanted) + labels).argsort()[: pictures.SHOWN]]

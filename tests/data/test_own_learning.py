"""A user's own data learns, whatever its classes, sizes and subjects."""

import warnings
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image

import capsbench
from capsbench import UserError
from capsbench.data.arrays import from_arrays, load_npz
from capsbench.data.folders import load_folder
from capsbench.data.folds import fold_of
from capsbench.data.scenes import INDEX
from capsbench.data.splits import Splits
from capsbench.model.flops import measure_flops
from capsbench.model.networks import Task
from capsbench.runs.resolve import resolve
from capsbench.settings.presets import departures
from capsbench.training.loop import Training
from capsbench.training.progress import Progress
from capsbench.verdicts.contrasts import contrast_of
from capsbench.verdicts.statistics import Estimate, judge

from helpers import CPU, ROUTERS, fake_record, load, noise, records, report_of, tiny, train, training

HERE = {"preset": "quick", "device": "cpu", "mlflow": False}


def left_or_right(side=32):
    images, labels = np.random.default_rng(0).integers(100, size=(100, side, side, 3), dtype="u1"), np.arange(100) % 2
    images[labels == 0, :, : side // 2] += 150
    images[labels == 1, :, side // 2 :] += 150
    return images, labels


@pytest.mark.parametrize("router", ROUTERS)
def test_fault_30_every_router_learns_two_classes_at_its_defaults(router):
    np.savez("set.npz", **dict(zip("xy", left_or_right(), strict=True)))
    settings = resolve({"router": router, "dataset": "set.npz", "preset": "quick", "max_steps": 40, "batch_size": 16})
    run = Training(settings, splits := Splits(load_npz(Path("set.npz"), None), True, None, None), CPU, Progress())
    while not run.finished:
        run.advance()
    assert run.evaluator.score(splits.test).accuracy == 1


def test_fault_30_the_cause_is_the_scale_of_the_votes_and_the_collapse_names_it():
    earlier = {"scale_votes": False, "standardise": "none", "read_out": "fixed"}
    run = capsbench.train(router="none", dataset=left_or_right(), max_steps=40, batch_size=16, **earlier, **HERE)
    assert run.metrics.test_accuracy == 0.5 and "--standardise dataset, --scale-votes true" in run.warnings["collapsed"]
    assert not any(resolve({"dataset": name}).scale_votes for name in ("mnist", "cifar10", "parts", "smallnorb"))


@pytest.mark.parametrize(
    "earlier",
    [{"scale_votes": False, "stride": 1}, {"model": "cnn", "stride": 1}, {"backbone": "resnet", "scale_votes": False}],
)
def test_the_settings_of_earlier_releases_on_own_data_can_be_had_again(earlier):
    Path("set").mkdir()
    usual = {name: value for name, value in earlier.items() if name in ("model", "backbone")}
    assert resolve({"dataset": "set", "standardise": "none"} | earlier).run_id == resolve(usual).run_id
    assert departures(resolve({"dataset": "set"} | usual)).keys() <= {"backbone"}


@pytest.mark.slow
@pytest.mark.parametrize(("counts", "least"), [({0: 500, 6: 500}, 0.8), ({0: 400, 6: 150, 1: 50}, 0.5)])
def test_fault_30_photographs(real_data, counts, least):
    images, labels = load("cifar10", real_data).train
    chosen = torch.cat([(labels == label).nonzero()[:count, 0] for label, count in counts.items()])
    run = capsbench.train(dataset=(images[chosen], labels[chosen]), max_steps=60, **HERE)
    assert run.metrics.balanced_accuracy > least


def test_balanced_sampling_draws_each_class_equally_and_every_rare_image():
    data = from_arrays({"x": np.stack([noise(n) for n in range(100)]), "y": np.arange(100) // 90}, "set")
    run = training(data, balance=True, batch_size=10, validation=False)
    drawn, labels = run._epoch_layouts(1)[..., INDEX].flatten(), run.splits.train.labels
    assert labels[drawn].bincount().tolist() == [40, 40] and len(drawn[labels[drawn] == 1].unique()) == 8


@pytest.mark.parametrize("model", ["capsnet", "cnn", "cnn-matched"])
def test_fault_39_a_larger_image_takes_a_stride_and_no_larger_network(model):
    large = train(dataset=tuple(part[:10] for part in left_or_right(96)), model=model, max_steps=1)
    at_40_px = measure_flops(large.settings, Task((3, 40, 40), 2))
    unstrided = measure_flops(large.settings.model_copy(update={"stride": 1}), Task((3, 96, 96), 2))
    assert large.metrics.flops < 1.1 * at_40_px < unstrided / 4


@pytest.mark.parametrize("channels", [2, 4, 7])
def test_fault_39_any_number_of_channels_first_or_last(cli, channels):
    images, labels = np.stack([noise(n, channels, 24) for n in range(20)]), np.arange(20) % 2
    run = train(dataset=(images, labels))
    assert run.data.image == (channels, 24, 24) and train(dataset=(images.transpose(0, 3, 1, 2), labels)) == run
    assert torch.equal(capsbench.load(run.run_id).preprocess(images), torch.tensor(images).movedim(3, 1) / 255)
    cli("inspect", run.run_id)
    if channels > 4:
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            Path(f"bands/{label}").mkdir(parents=True, exist_ok=True)
            imagecodecs.imwrite(f"bands/{label}/{number:02}.tif", image, extrasample=0, photometric="minisblack")
        run = train(dataset="bands")
        assert run.data.image == (7, 24, 24) and cli("predict", run.run_id, "bands/0/00.tif").out
        assert (
            "takes 7 channels"
            in cli("predict", run.run_id, f"results/runs/{run.run_id}/reconstructions.png", code=1).err
        )


@pytest.fixture
def patients():
    """Forty, each with five near copies of an image. Its first pixel says whose it is."""
    Path("set").mkdir()
    lines = ["file,label,patient_id"]
    for number in range(200):
        pixels = noise(patient := number // 5) // 2 + noise(("copy", number)) // 50
        pixels[0, 0] = patient
        Image.fromarray(pixels).save(f"set/{number}.png")
        lines.append(f"{number}.png,{'ab'[patient % 2]},P{patient}")
    Path("set/labels.csv").write_text("\n".join(lines))


def subjects(dataset):
    return [set(split.images[:, 0, 0, 0].tolist()) for split in (dataset.train, dataset.validation, dataset.test)]


def test_fault_33_a_group_stays_on_one_side_by_default(cli, patients):
    assert "one patient_id stay in one split" in cli("data", "set").out
    sides = subjects(load_folder(Path("set"), 20))
    assert list(map(len, sides)) == [29, 3, 8] and len(set.union(*sides)) == 40
    how = {"dataset": "set", "image_size": 20, "model": "cnn", "max_steps": 150, "shift": 0, "test_limit": None}
    assert train(**how, group="none").metrics.test_accuracy > 0.95 and train(**how).metrics.test_accuracy < 0.8
    assert "patient_id" in cli("run", *tiny(dataset="set", group="patient"), code=1).err
    assert "has no columns" in cli("run", *tiny(group="patient"), code=1).err


def test_folds_test_each_image_once_and_keep_groups_whole(patients):
    whole = load_folder(Path("set"), 20)
    for first in (0, 4):
        folds = [subjects(fold_of(whole, 4, seed)) for seed in range(first, first + 4)]
        assert sorted(patient for *_, test in folds for patient in test) == list(range(40))
        assert all(sum(map(len, sides)) == 40 and sum(p % 2 for p in sides[2]) == 5 for sides in folds)
    assert subjects(fold_of(whole, 4, 0))[2] != subjects(fold_of(whole, 4, 4))[2]
    with pytest.raises(UserError, match="only 40 distinct"):
        fold_of(whole, 41, 0)


def test_a_study_of_folds_runs_each_and_says_how_it_was_judged(cli):
    cli("matrix", *tiny(router="none,em", folds=3, max_steps=20, tune=False), "--no-mlflow")
    assert sorted(record.data.origins["test"] for record in records())[::2] == [f"fold {n} of 3" for n in (1, 2, 3)]
    assert "Nadeau and Bengio" in " ".join(cli("report", "--section", "verdicts").out.split())


def test_the_test_allows_for_folds_sharing_data():
    """Two learners of equal merit, each a nearest mean on features of its own, on 300 data sets."""
    random, folds, false = np.random.default_rng(0), 5, {"plain": 0, "corrected": 0}
    arms = report_of([fake_record(folds=folds)]).studies[0].arms
    for _ in range(300):
        labels = np.arange(60) % 2 * 2 - 1
        features, differences = random.normal(0.2 * labels[:, None], size=(2, 60, 5)), []
        for test in (test for _ in range(3) for test in random.permutation(60).reshape(folds, -1)):
            trained = np.delete(features * labels[:, None], test, axis=1).mean(1, keepdims=True)
            differences.append(np.diff(((features[:, test] * trained).sum(2) * labels[test] > 0).mean(1)).item())
        with warnings.catch_warnings(action="ignore"):
            false["plain"] += judge([Estimate.of(differences, 1 / 12)], 0.005)[0].is_real
            false["corrected"] += judge([contrast_of([dict(enumerate(differences))], [1], arms, 12)], 0.005)[0].is_real
    assert false["corrected"] <= 0.06 * 300 < false["plain"] / 3


@pytest.mark.slow
@pytest.mark.parametrize("router", ROUTERS)
def test_fault_47_every_router_learns_a_hundred_classes(real_data, router):
    images, labels = load("mnist", real_data).train
    pairs = torch.cat([images[:12_000], images[12_000:24_000]], dim=2), 10 * labels[:12_000] + labels[12_000:24_000]
    run = capsbench.train(router=router, dataset=pairs, channels=16, types=4, batch_size=32, **HERE)
    assert run.metrics.test_accuracy > 0.4

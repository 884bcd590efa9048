import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from capsbench.variants.datasets import affnist
from capsbench.variants.datasets.affnist_synth import synthesise, transform
from scipy.io import savemat

import capsbench
from capsbench.data import scenes
from capsbench.data.catalog import data_hash
from capsbench.data.dataset import Split
from capsbench.data.download import fetch
from capsbench.data.splits import Splits
from capsbench.errors import UserError
from capsbench.runs.resolve import resolve
from capsbench.seeds import stream

from helpers import load, tiny, train


@pytest.fixture
def digits():
    return load("digits")


@pytest.mark.parametrize(
    ("name", "kind"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST"), ("cifar10", "CIFAR10")]
)
def test_the_loaders_read_what_torchvision_reads(real_data, name, kind):
    import torchvision

    ours = load(name, real_data)
    for split in (ours.train, ours.test):
        theirs = getattr(torchvision.datasets, kind)(real_data, train=split is ours.train)
        assert np.array_equal(split.images.squeeze(3), theirs.data) and np.array_equal(split.labels, theirs.targets)


def test_validation_is_a_fixed_tenth_apart_from_training(digits):
    numbered = replace(digits, train=Split(torch.arange(1000).view(-1, 1, 1, 1), torch.arange(1000) % 10))
    first, second = (Splits(numbered, True, None, None) for _ in range(2))
    held, kept = first.validation.images.flatten().tolist(), first.train.images.flatten().tolist()
    assert len(held) == 100 and sorted(held + kept) == list(range(1000))
    assert torch.equal(first.validation.images, second.validation.images)


def test_fault_20_one_image_repeated_gets_every_shift_and_flip():
    image = torch.arange(1, 37, dtype=torch.uint8).view(1, 6, 6, 1)
    source = Split(image, torch.zeros(1).long())
    layout = scenes.draw_layout(source, torch.zeros(1000).long(), (6, 6), 1, stream(0), shift=2, flip=True)
    padded = torch.nn.functional.pad(image[0, ..., 0], (2, 2, 2, 2))
    windows = [padded[y : y + 6, x : x + 6] for y in range(5) for x in range(5)]
    expected = torch.stack(windows + [window.flip(1) for window in windows])
    assert torch.equal(
        scenes.compose(source, layout, (6, 6)).images[:, 0, ..., 0].unique(dim=0), expected.unique(dim=0)
    )


def test_overlaps_pair_different_classes_and_keep_all_ink(digits):
    test = Splits(replace(digits, canvas=32, objects=2), True, None, None).test
    assert test.images.shape == (3550, 2, 32, 32, 1) and len(test.labels.unique(dim=0)) == 90
    assert (test.labels[:, 0] != test.labels[:, 1]).all()
    assert torch.equal(test.images[:355, 0].sum((1, 2, 3)), digits.test.images.sum((1, 2, 3)))


def test_synthetic_affine_digits_are_fixed_and_stay_in_frame(digits):
    source = digits.test.take(slice(40))
    whole = synthesise(source)
    assert whole.images.shape == (40 * 32, 40, 40, 1) and torch.equal(whole.labels, source.labels.repeat(32))
    assert torch.equal(synthesise(source, 40).images, whole.images[:40])
    ink = whole.images.sum((1, 2, 3)) / source.images.sum((1, 2, 3)).repeat(32)  # the determinant, if none is lost
    assert 0.63 < ink.min() < 0.7 and 1.35 < ink.max() < 1.45 and ink.mean() == pytest.approx(1, abs=0.015)
    assert whole.images[:, 1].any() and whole.images[:, :, -2].any()  # shifts reach the edges


def test_synthetic_affine_digits_are_rotated_then_sheared_then_scaled():
    # A quarter turn takes (x, y) to (-y, x); the shear, to (-y, x - 0.2 y); and the scaling, to (-2 y, 3 x - 0.6 y).
    matrix = transform(torch.tensor([90.0]), torch.tensor([0.2]), torch.tensor([[2.0, 3.0]]))
    torch.testing.assert_close(matrix[0], torch.tensor([[0, -2], [3, -0.6]]))


def test_a_new_version_of_a_data_set_has_a_new_hash_and_the_others_keep_theirs():
    synthetic, mnist = (data_hash(resolve({"dataset": name}), Path())[:12] for name in ("affnist-synth", "mnist"))
    assert synthetic != "b63230b2df2f" and mnist == "e64c60091bc6"  # as the runs of version 1 have them


def test_a_run_on_an_older_version_still_predicts_but_is_not_scored_again(real_data, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("capsbench.data.catalog.pinned_hash", lambda *_: "of version 1")
        old = train(dataset="affnist-synth", data_dir=real_data, validation=False)
    assert len(capsbench.load(old.run_id).predict(torch.rand(2, 1, 40, 40))) == 2
    with pytest.raises(UserError, match=r"the way that it is made, have changed\. Trained weights can still predict"):
        capsbench.evaluate(old, "noise", data_dir=real_data, mlflow=False)


def write_mat(path, images, labels):
    path.parent.mkdir(parents=True, exist_ok=True)
    fields = {
        "image": images.reshape(len(images), -1).T,
        "label_int": labels[None],
        "label_one_of_n": np.eye(10)[labels].T,
    }
    savemat(path, {"affNISTdata": fields})


@pytest.fixture
def official(monkeypatch):
    monkeypatch.setattr(affnist, "IMAGES", 64)
    return np.random.default_rng(0).integers(256, size=(64, 40, 40), dtype=np.uint8), np.arange(64) % 10


def test_affnist_reads_the_same_from_both_official_layouts(official, monkeypatch, digits):
    monkeypatch.setattr(affnist.MNIST, "load", lambda self, folder: digits)
    images, labels = official
    write_mat(Path("one/affNIST/test.mat"), images, labels)
    Path("many/affNIST").mkdir(parents=True)
    with zipfile.ZipFile("many/affNIST/test_batches.zip", "w") as archive:
        for n in range(32):
            write_mat(Path("part.mat"), images[2 * n : 2 * n + 2].astype(float), labels[2 * n : 2 * n + 2])
            archive.write("part.mat", f"test_batches/{n + 1}.mat")
    for folder in map(Path, ("one", "many")):
        fetch(affnist.AffNIST().archives(folder)[0], folder)
        test = affnist.AffNIST().load(folder).unfamiliar.take(None)
        assert np.array_equal(test.images[..., 0], images) and np.array_equal(test.labels, labels)


def test_affnist_refuses_files_that_are_not_the_whole_test_set(official):
    write_mat(Path("affNIST/test.mat"), *(part[:10] for part in official))
    with pytest.raises(UserError, match="hold 10 images"):
        affnist.AffNIST().load(Path())
    Path("affNIST/test.mat").write_bytes(Path("affNIST/test.mat").read_bytes()[:999])
    with pytest.raises(UserError, match=r"test\.mat is damaged"):
        affnist.AffNIST().load(Path())


def test_fault_22_without_the_official_files_there_is_no_affnist(cli, tmp_path):
    err = cli("run", "--dataset", "affNIST", code=1).err
    assert "test.mat" in err and str(tmp_path / "data/affNIST") in err and not Path("results").exists()


@pytest.mark.parametrize("name", ["affnist", "affnist-synth", "multimnist", "cifar10"])
def test_a_run_on_real_data(cli, real_data, official, name):
    write_mat(Path("data/affNIST/test.mat"), *official)
    for entry in real_data.iterdir():
        if entry.name != "affNIST":
            Path("data", entry.name).symlink_to(entry)
    record = json.loads(cli("run", *tiny(dataset=name, validation=False), "--no-mlflow", "--json").out)
    assert record["settings"]["dataset"] == name and record["data"]["test_images"] == 20
    assert (record["metrics"]["familiar_accuracy"] is not None) == (record["matched"] is not None) == ("aff" in name)

"""Data that could be misread in silence."""

import gzip
import hashlib
import json
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image

import capsbench
from capsbench import Archive, UserError
from capsbench.data.arrays import load_npz
from capsbench.data.dataset import content_hash
from capsbench.data.download import fetch
from capsbench.data.folders import load_folder
from capsbench.data.splits import Splits

from helpers import noise, records, tiny, train, write_images


def content(dataset):
    return dataset.classes, content_hash(dataset.train, dataset.test)


def write_classes(folder, count=3, names="ab"):
    for name in names:
        write_images(f"{folder}/{name}", count)


@pytest.mark.parametrize(
    ("dtype", "gain", "offset", "suffix", "channels"),
    [
        ("u2", 1, 0, "png", 1),
        ("u2", 16, 0, "png", 1),
        ("u2", 257, 0, "tif", 1),
        ("u2", 16, 0, "png", 3),
        ("u2", 1, 0, "tif", 3),
        ("i2", 8, -1024, "tif", 1),
        ("i4", 10**5, -7, "tif", 1),
        ("f4", 1 / 255, 0, "tif", 1),
        ("f4", 3, -1, "tif", 3),
        ("f8", 1e-5, -1e-3, "tiff", 1),
    ],
)
def test_fault_23_deep_images_read_as_their_8_bit_copies(dtype, gain, offset, suffix, channels):
    for number in range(12):
        pixels = noise(number, channels) // (1 + number % 3)  # dim ones must stay dim
        pixels[0, 0], pixels[0, 1] = 0, pixels.max() if number % 3 else 255
        for folder in ("plain", "deep"):
            Path(folder, "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"plain/{'ab'[number % 2]}/{number}.png")
        deep, colour = (gain * pixels.astype(float) + offset).astype(dtype), (suffix, channels) == ("tif", 3)
        imagecodecs.imwrite(
            f"deep/{'ab'[number % 2]}/{number}.{suffix}", deep, **({"photometric": "rgb"} if colour else {})
        )
    assert content(load_folder(Path("deep"), 20)) == content(load_folder(Path("plain"), 20))


def test_fault_23_the_scale_is_stated_kept_for_predict_and_never_clips_in_silence(cli, capsys):
    for number in range(12):
        Path("set", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        imagecodecs.imwrite(
            f"set/{'ab'[number % 2]}/{number}.png",
            np.roll(np.linspace(0, 4095, 400), number).astype("u2").reshape(20, 20) // (1 + number // 8),
        )
    assert "0 to 4095, scaled" in cli("run", *tiny(dataset="set", image_size=20), "--no-mlflow").err
    for name, value in (("dim", 1024), ("hot", 9000)):
        imagecodecs.imwrite(f"{name}.png", np.full((20, 20), value, "u2"))
    pixels = capsbench.load(records()[0].run_id).preprocess(["dim.png", "hot.png"])
    assert pixels.unique().tolist() == pytest.approx([64 / 255, 1]) and "pixels of 1 image." in capsys.readouterr().err


@pytest.mark.parametrize(("gain", "offset", "dtype"), [(16, 0, "u2"), (2 / 255, -1, "f4"), (1, -128, "i1")])
def test_fault_23_arrays_too(gain, offset, dtype):
    images, labels = np.stack([noise(number) for number in range(10)]), np.arange(10) % 2
    (
        np.savez("plain.npz", x=images, y=labels),
        np.savez("deep.npz", x=(gain * images.astype(float) + offset).astype(dtype), y=labels),
    )
    assert content(load_npz(Path("deep.npz"), None)) == content(load_npz(Path("plain.npz"), None))


@pytest.mark.parametrize(
    ("training", "test"),
    [
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("archive/Pets/TrainSet/{}", "archive/Pets/TestSet/{}"),
        ("Training Data/images/{}", "Testing Data/images/{}"),
        ("train2017/{}/images", "val2017/{}/images"),
        ("TRAINING_SET/{}", "holdout/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_fault_24_split_folders_are_never_classes(training, test):
    for name in "ab":
        for clean, other in (("train", training), ("test", test)):
            write_images(f"clean/{clean}/{name}", 3)
            shutil.copytree(f"clean/{clean}/{name}", f"other/{other.format(name)}")
    assert content(load_folder(Path("other"), 20)) == content(load_folder(Path("clean"), 20))


@pytest.mark.parametrize(
    "folders",
    [
        "train test",
        "fold1/a fold1/b fold2/a fold2/b",
        "train_x/a train_x/b train_y/a train_y/b",
        "train/a train/b bus/c",
        "train/a train/b test/a test/b test_old/a test_old/b",
        "data/a data/b data/c test/a test/b",
        "x/train/a x/train/b y/train/c y/train/d",
    ],
)
def test_fault_24_a_layout_that_reads_two_ways_is_refused_by_name(folders):
    for folder in folders.split():
        write_images(f"set/{folder}", 2)
    with pytest.raises(UserError, match=r"two ways: .*\w/") as caught:
        load_folder(Path("set"), 20)
    assert any(f"{folder.partition('/')[0]}/" in str(caught.value) for folder in folders.split())


def test_fault_25_copies_of_test_images_are_not_trained_on(cli):
    write_classes("set/train", 20), write_classes("set/test", 22)
    for number in range(6):
        Image.open(f"set/train/a/{number}.png").save(f"set/test/a/again {number}.bmp")
    assert "6 training images, which are copies" in cli("run", *tiny(dataset="set"), "--no-mlflow").err
    assert records()[0].data.test_copies == 0 and records()[0].data.train_images == 31


def test_fault_25_a_drawn_split_keeps_copies_on_one_side():
    images, labels = np.stack([noise(number % 40) for number in range(120)]), np.arange(120) % 2
    np.savez("set.npz", x=images, y=labels)
    splits = Splits(load_npz(Path("set.npz"), None), True, None, None)
    sides = [split.images.flatten(1) for split in (splits.train, splits.validation, splits.test)]
    assert [len(side) for side in sides] == [87, 9, 24] and sum(len(side.unique(dim=0)) for side in sides) == 40


@pytest.mark.parametrize("unlabelled", ["test", "test/unknown", "seg_pred/seg_pred"])
def test_fault_26_a_labelled_val_serves_beside_an_unlabelled_test(cli, unlabelled):
    write_classes("set/train", 5), write_classes("set/val", 2), write_images(f"set/{unlabelled}", 3)
    result = cli("data", "set")
    assert "test       4 from val/" in result.out and "is not used: its images have no class" in result.err
    assert "a (" in result.out and Image.open("set-sample.png").width > 500 and not Path("results").exists()


@pytest.mark.parametrize("names", ["{}_images {}_labels", "X_{} y_{}", "{}X {}Y"])
def test_fault_26_three_labelled_splits_each_serve(cli, names):
    arrays = {}
    for role, count in (("train", 10), ("val", 4), ("test", 6)):
        images = np.stack([noise((role, number)) for number in range(count)])
        arrays |= dict(zip(names.format(role, role).split(), (images, np.arange(count)[:, None] % 2), strict=True))
    np.savez("set.npz", **arrays)
    err = cli("run", *tiny(dataset="set.npz"), "--no-mlflow").err
    assert f"validation 4 from {list(arrays)[2]}" in err and "batch is larger than the training set" in err
    assert (records()[0].data.train_images, records()[0].data.test_images) == (10, 6)
    assert train(dataset="set.npz", validation=False).data.train_images == 14


@pytest.mark.parametrize(
    "where", ["MNIST/raw/a-b.idx3-ubyte", "a-b.idx3-ubyte", "x/a-b-idx3-ubyte/a-b.idx3-ubyte", "a-b.idx3-ubyte.gz"]
)
def test_fault_27_a_standard_file_is_found_under_its_other_name_by_its_checksum(where):
    name = "MNIST/raw/a-b-idx3-ubyte"
    archive, file = Archive(f"{name}.gz", {name: hashlib.md5(b"digits").hexdigest()}, []), Path("data", where)
    file.parent.mkdir(parents=True)
    pack = gzip.compress if where.endswith(".gz") else bytes
    file.write_bytes(pack(b"clothes"))
    with pytest.raises(UserError, match="is missing"):
        fetch(archive, Path("data"))
    file.write_bytes(pack(b"digits"))
    fetch(archive, Path("data"))
    assert archive.read(Path("data"), name) == b"digits"


def test_fault_28_a_collapsed_model_is_named_and_uneven_classes_get_balanced_accuracy(cli):
    labels = torch.tensor([0] * 45 + [1] * 5)
    np.savez("set.npz", x_train=np.zeros((50, 20, 20)), y_train=labels, x_test=np.ones((50, 20, 20)), y_test=labels)
    result = cli("run", *tiny(dataset="set.npz", test_limit=None, max_steps=40, model="cnn"), "--no-mlflow")
    assert "Try --balance true, --lr 0.0008, or more steps." in " ".join(result.err.split())
    assert "has collapsed" in result.err and "test accuracy 90.00%, balanced 50.00%" in result.out
    (row,) = json.loads(cli("report", "--format", "json").out)["tables"][0]["rows"]
    assert row[1]["text"] == "90.00 (n=1), balanced 50.00, 1 collapsed"

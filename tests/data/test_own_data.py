"""Folders and .npz files as people have them."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import capsbench
from capsbench.data.arrays import load_npz
from capsbench.data.dataset import content_hash
from capsbench.data.folders import load_folder
from capsbench.data.images import read_image
from capsbench.errors import UserError

from helpers import records, tiny


def write_class(folder, colour, count=6):
    Path(folder).mkdir(parents=True)
    for n in range(count):
        Image.new("RGB", (20 + 7 * n, 50 - n), colour).save(Path(folder, f"{n}.{'PNG' if n % 2 else 'bmp'}"))


def test_every_kind_of_image_reads_as_it_looks():
    upright = Image.new("L", (8, 12), 255)
    upright.paste(100, (0, 0, 4, 6))
    exif = Image.Exif()
    exif[0x0112] = 6
    clear = Image.new("RGBA", upright.size, (9, 9, 9, 0))
    clear.paste((100, 100, 100, 255), (0, 0, 4, 6))
    upright.convert("P").save("palette.gif")
    upright.convert("CMYK").save("print.tiff")
    upright.rotate(90, expand=True).save("turned.png", exif=exif)
    Image.fromarray(np.asarray(upright).astype(np.uint16) * 257).save("deep.png")
    clear.save("clear.png")
    for name in ("palette.gif", "print.tiff", "turned.png", "deep.png", "clear.png"):
        assert np.array_equal(read_image(Path(name), 12, 8, (0, 65535)).image, upright.convert("RGB")), name


def test_clutter_and_a_macs_accents_change_nothing():
    write_class("clean/café", "red"), write_class("clean/thé", "blue")
    for name in ("café", "thé"):
        shutil.copytree(f"clean/{name}", f"messy/{unicodedata.normalize('NFD', name)}")
    for stray in (".DS_Store", "notes.txt", "__MACOSX/x/._0.bmp", ".git/HEAD"):
        Path("messy", stray).parent.mkdir(parents=True, exist_ok=True)
        Path("messy", stray).write_text("x")
    for stray in (".DS_Store", "._0.bmp", "Thumbs.db", "labels.csv"):
        Path("messy", unicodedata.normalize("NFD", "thé"), stray).write_text("x")
    clean, messy = (load_folder(Path(name), 20) for name in ("clean", "messy"))
    assert messy.classes == ("café", "thé") and messy.train.images.shape == (10, 20, 20, 3)
    assert content_hash(clean.train, clean.test) == content_hash(messy.train, messy.test)


def test_train_and_test_folders_are_kept_and_grey_stays_grey():
    for part, count, light, dark in (("Train", 4, "white", "black"), ("test", 2, "silver", "gray")):
        write_class(f"set/{part}/a", light, count), write_class(f"set/{part}/b", dark, count)
    dataset = load_folder(Path("set"), None)
    assert dataset.train.images.shape == (8, 32, 32, 1) and dataset.test.labels.tolist() == [0, 0, 1, 1]


def test_a_class_may_be_called_train():
    write_class("set/train", "red"), write_class("set/bus", "blue")
    assert load_folder(Path("set"), 17).classes == ("bus", "train")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("set/train/a/9.jpg").write_text("not one"), "Cannot read the image .*a/9.jpg"),
        (lambda: Path("set/train/empty").mkdir(), "empty holds no images"),
        (lambda: write_class("set/test/new", "red"), "'new' .* missing from training"),
        (lambda: shutil.rmtree("set/train/b"), "at least two classes"),
    ],
)
def test_what_is_wrong_with_a_folder_is_named(spoil, message):
    write_class("set/train/a", "red"), write_class("set/train/b", "blue"), write_class("set/test/a", "red")
    spoil()
    with pytest.raises(UserError, match=message):
        load_folder(Path("set"), 20)


def test_a_set_too_large_for_memory_is_refused_before_any_image_is_read(monkeypatch):
    for name in "ab":
        Path("set", name).mkdir(parents=True)
        for n in range(500):
            Path("set", name, f"{n}.png").touch()
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 4e9, "total": 8e9}))
    with pytest.raises(UserError, match=r"would take 3\.1 GB"):
        load_folder(Path("set"), 1024)


IMAGES = np.random.default_rng(0).integers(256, size=(20, 18, 19, 3), dtype=np.uint8)
LABELS = np.arange(20) % 2


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": IMAGES / 255, "y": LABELS.astype(float)},
        {"images": IMAGES.transpose(0, 3, 1, 2).astype(">f4"), "labels": LABELS[:, None]},
        {"x_train": IMAGES, "y_train": np.eye(2)[LABELS]},
        {"x": IMAGES, "y": np.array([b"cat", b"dog"])[LABELS]},
        {"x": IMAGES, "y": 5 + 2 * LABELS},
    ],
)
def test_arrays_in_any_usual_form_read_alike(arrays):
    np.savez("clean.npz", x=IMAGES, y=LABELS), np.savez_compressed("other.npz", **arrays)
    clean, other = (load_npz(Path(name), None) for name in ("clean.npz", "other.npz"))
    assert content_hash(clean.train, clean.test) == content_hash(other.train, other.test)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([Payload()]), "y": LABELS}, "plain arrays"),
        ({"arr_0": IMAGES}, "holds arr_0, but needs"),
        ({"x": IMAGES, "y": LABELS[:3]}, "20 images for 3 labels"),
        ({"x": IMAGES, "images": IMAGES, "y": LABELS}, "several ways"),
        ({"x": IMAGES * np.nan, "y": LABELS}, "finite numbers"),
        ({"x": np.zeros((20, 784)), "y": LABELS}, "N x H x W"),
        ({"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES, "y_test": 2 * LABELS}, "class 2 .* missing from"),
    ],
)
def test_what_is_wrong_with_arrays_is_named_and_nothing_is_unpickled(arrays, message):
    np.savez("set.npz", **arrays)
    with pytest.raises(UserError, match=message):
        load_npz(Path("set.npz"), None)
    assert not Path("unpickled").exists()


def test_from_a_folder_to_predictions(cli):
    write_class("pets/rød $x_$", "red", 20), write_class("pets/blue", "blue", 20)
    flags = {"image_size": 21, "max_steps": 60, "standardise": "dataset", "crop": 19}
    cli("run", *tiny(dataset="pets", **flags), "--no-mlflow")
    (record,) = records()
    Path("pets").rename("moved")
    assert "already done" in cli("run", *tiny(dataset="moved", **flags), "--no-mlflow").err
    assert "pets does not exist" in cli("inspect", record.run_id, code=1).err
    assert len(cli("inspect", record.run_id, "--dataset", "moved").out.split()) == 4

    files = ["moved/rød $x_$/0.bmp", "moved/blue/1.PNG"]
    predictions = json.loads(cli("predict", record.run_id[:5], *files, "--json").out)
    assert [prediction["labels"] for prediction in predictions] == [["rød $x_$"], ["blue"]]
    model = capsbench.load(f"results/runs/{record.run_id}")
    with torch.no_grad():
        presence = model(model.preprocess(files)).presence
    assert presence[1].tolist() == pytest.approx(list(predictions[1]["presence"].values()))
    assert "Cannot read the image absent.png" in cli("predict", record.run_id, "absent.png", code=1).err

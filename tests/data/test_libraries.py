"""Data and backbones from torchvision and Hugging Face."""

import gzip
import json
import shutil
import struct
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import random_split
from torchvision import models
from torchvision.datasets import KMNIST, ImageFolder

import capsbench
from capsbench import UserError
from capsbench.data.arrays import from_arrays
from capsbench.data.catalog import load_dataset
from capsbench.data.given import as_arrays
from capsbench.runs.resolve import resolve

from helpers import TINY, noise, tiny, train

NAMES = {"train": ["ant", "bee", "cat"], "test": ["bee", "cat"]}


def content(dataset):
    """Whatever the order of the images and the numbers of the classes."""
    parts = (zip(*split, strict=True) for split in (dataset.train, dataset.test))
    return [sorted((dataset.classes[label], image.numpy().tobytes()) for image, label in own) for own in parts]


def pooled(splits):
    return sorted([*splits[0], *splits[1]])


def read(path, **choices):
    return content(load_dataset(resolve({"dataset": path} | choices), Path()))


def given(data):
    return content(from_arrays(as_arrays(data), "data"))


@pytest.fixture
def clean():
    for split, names in NAMES.items():
        for name, number in ((name, number) for name in names for number in range(4)):
            Path("set", split, name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(noise((split, name, number), 3, 30 + number)).save(f"set/{split}/{name}/{number}.png")
    return read("set")


@pytest.fixture
def hub(clean):
    def split(name):
        files = sorted(Path("set", name).rglob("*.png"))
        columns = {
            "img": [{"bytes": f.read_bytes(), "path": None} for f in files],
            "kind": [f.parent.name for f in files],
        }
        features = {"img": datasets.Image(), "kind": datasets.ClassLabel(names=NAMES[name][::-1])}
        return datasets.Dataset.from_dict(columns, datasets.Features(features))

    return datasets.DatasetDict({name: split(name) for name in NAMES})


def test_fault_32_labels_are_matched_by_name(clean):
    first, second = ImageFolder("set/train"), ImageFolder("set/test")
    assert given((first, second)) == given({"test": second, "train": first}) == clean
    assert pooled(given(first + second)) == pooled(clean)
    with pytest.raises(UserError, match="'ant' is in the test or validation split, but is missing from training"):
        given((second, first))


def test_fault_32_what_random_split_gives_is_one_data_set_with_its_names(clean):
    splits = random_split(ImageFolder("set/train"), [9, 3])
    run = train(dataset=splits, validation=False)
    assert (run.data.classes, run.data.train_images, run.data.test_images) == (NAMES["train"], 9, 3)
    assert len(capsbench.sweep(**TINY | {"dataset": splits}, router="none", seeds=1, device="cpu", mlflow=False)) == 1


def test_fault_36_hugging_faces_objects_and_formats_read_as_folders_do(clean, hub):
    hub.save_to_disk("saved")
    Path("repository/data").mkdir(parents=True)
    for name, split in hub.items():
        split.to_parquet(f"repository/data/{name}-00000-of-00001.parquet")
        files = sorted(Path("set", name).rglob("*.png"))
        plain = {"image": [file.read_bytes() for file in files], "label": [file.parent.name for file in files]}
        Path("pandas", name).mkdir(parents=True)
        pd.DataFrame(plain).to_parquet(f"pandas/{name}/0.parquet")
    assert (
        given(hub) == given(hub.with_format("torch")) == read("saved") == read("repository") == read("pandas") == clean
    )
    assert pooled(read("pandas/train/0.parquet")) == clean[0]
    assert train(dataset=hub).data.classes == NAMES["train"][::-1]


def test_what_is_wrong_with_a_hugging_face_data_set_is_named(hub, cli, monkeypatch, capsys):
    unlabelled = hub["test"].remove_columns("kind").add_column("kind", [-1] * 8)
    assert (
        len(pooled(given({"train": hub["train"], "test": unlabelled}))) == 12 and "no labels" in capsys.readouterr().err
    )
    spoilt = {
        "several labels": hub["train"].remove_columns("kind").add_column("labels", [[0, 1]] * 12),
        "holds the label": hub["train"].remove_columns("kind"),
        "not train, validation and test": {**hub, "extra": hub["test"]},
        "without streaming": hub["train"].to_iterable_dataset(),
    }
    for cause, data in spoilt.items():
        with pytest.raises(UserError, match=cause):
            given(data)
    Path("cut.parquet").write_text("PAR1")
    assert "cut.parquet cannot be read" in cli("data", "cut.parquet", code=1).err
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert "pip install datasets" in cli("data", "cut.parquet", code=1).err


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_fault_35_36_each_table_labels_its_own_split(clean, suffix):
    for split in NAMES:
        Path("flat", split).mkdir(parents=True)
        rows = []
        for number, file in enumerate(sorted(Path("set", split).rglob("*.png"))):
            Path("flat", split, f"{number}.png").write_bytes(file.read_bytes())
            rows.append({"file_name": f"{number}.png", "label": file.parent.name})
        text = "\n".join(map(json.dumps, rows)) if suffix == "jsonl" else pd.DataFrame(rows).to_csv(index=False)
        Path("flat", split, f"metadata.{suffix}").write_text(text)
    assert read("flat") == clean
    for by_table, by_folders in (("train", "test"), ("test", "train")):
        Path(by_table).mkdir()
        (
            Path("flat", by_table).rename(Path(by_table, by_table)),
            Path("set", by_folders).rename(Path(by_table, by_folders)),
        )
        assert read(f"./{by_table}") == clean


def test_fault_36_a_table_of_pixels(cli):
    images, labels = np.stack([noise(number) for number in range(30)]), np.arange(30) % 3
    table = pd.DataFrame(images.reshape(30, -1)).add_prefix("pixel")
    table.insert(0, "label", labels)
    Path("kaggle").mkdir()
    table.to_csv("kaggle/train.csv", index=False), table.drop(columns="label").to_csv("kaggle/test.csv", index=False)
    table.to_csv("bare.csv", index=False, header=False), table.iloc[:, ::-1].to_csv("indexed.csv", sep=";")
    assert (
        read("kaggle") == read("kaggle/train.csv") == read("bare.csv") == read("indexed.csv") == given((images, labels))
    )
    for name, header in (("german.csv", True), ("bare-german.csv", False)):
        (table / 255).assign(label=labels).to_csv(name, index=False, header=header, sep=";", decimal=",")
        assert read(name) == given((images / 255, labels))
    names = np.array(["coat, long", "coat, short", "shirt"])[labels]
    (table / 255).assign(label=names).to_csv("named.csv", index=False, sep=";")
    assert read("named.csv") == given((images / 255, names))
    table[:6].to_csv("kaggle/test.csv", index=False)
    assert "test       6 from x_test" in cli("data", "kaggle").out


def pixel_lines(labels):
    rows = [[label, *noise(number, 1, 8).ravel()] for number, label in enumerate(labels)]
    return [",".join(map(str, row)) for row in [["label", *(f"pixel{n}" for n in range(64))], *rows]]


@pytest.mark.parametrize(
    ("encoding", "change"),
    [
        ("utf-8-sig", lambda text: text.replace("\n", "\r\n")),
        ("utf-16", lambda text: text.replace(",", "\t")),
        ("utf-16-le", lambda text: f"Drinks, 2026\n\n{text}"),
        ("cp1252", lambda text: "sep=;\n" + text.replace(",", ";")),
        ("utf-8", lambda text: text.replace("é,", "e\u0301 ,", 2)),
        ("utf-8", lambda text: text.replace("\n", "\nrow,")),
    ],
    ids=["BOM", "UTF-16", "title", "Western", "space and loose accent", "row names"],
)
def test_however_a_table_of_pixels_was_saved_it_reads_as_its_arrays_do(encoding, change):
    labels = ["café", "None"] * 5
    Path("set.csv").write_bytes(change("\n".join(pixel_lines(labels))).encode(encoding))
    assert read("set.csv") == given((np.stack([noise(number, 1, 8) for number in range(10)]), labels))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1" + ",7" * 63 + ",#DIV/0!", "a pixel that is no number.*#DIV/0!"),
        ("1" + ",7" * 63, "a pixel that is no number"),
        ("1" + ",7" * 65, "more cells"),
        ("NA" + ",7" * 64, "no label"),
    ],
    ids=["error value", "short", "long", "unlabelled"],
)
def test_what_is_wrong_with_a_table_of_pixels_is_named_with_its_row(row, cause):
    Path("set.csv").write_text("\n".join([*pixel_lines([0, 1] * 5), row]))
    with pytest.raises(UserError, match=f"Image 11 of .*set.csv has {cause}"):
        read("set.csv")


def test_torchvisions_data_sets_by_name(cli, monkeypatch):
    monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", lambda url, **_: url)
    monkeypatch.setattr(
        "torchvision.datasets.utils._urlretrieve", lambda url, to: shutil.copy(f"mirror/{Path(url).name}", to)
    )
    assert "torchvision cannot give KMNIST" in cli("run", *tiny(dataset="torchvision:kmnist"), code=1).err
    Path("mirror").mkdir()
    for part, count in (("train", 40), ("t10k", 10)):
        pixels = (
            struct.pack(">4i", 2051, count, 28, 28)
            + np.stack([noise((part, n), 1, 28) for n in range(count)]).tobytes()
        )
        labels = struct.pack(">2i", 2049, count) + bytes(n % 10 for n in range(count))
        for name, packed in (("images-idx3", pixels), ("labels-idx1", labels)):
            Path(f"mirror/{part}-{name}-ubyte.gz").write_bytes(gzip.compress(packed))
    monkeypatch.setattr(KMNIST, "resources", [(name, None) for name, _ in KMNIST.resources])
    record = json.loads(cli("run", *tiny(dataset="torchvision:KMNIST"), "--no-mlflow", "--json").out)
    assert (record["data"]["classes"], record["data"]["test_images"]) == (KMNIST.classes, 10)
    assert train(dataset=(KMNIST("data"), KMNIST("data", train=False))).run_id == record["run_id"]
    assert "KMNIST" in cli("run", "--dataset", "torchvision:KMNST", code=1).err


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "regnet_y_400mf"])
def test_torchvisions_models_are_backbones(name):
    run = train(backbone=getattr(models, name), max_steps=2)
    network = capsbench.load(run.run_id).network
    assert run.settings.backbone == f"torchvision:{name}" and min(network.stem(torch.rand(1, 1, 24, 24)).shape[2:]) >= 6


def test_a_backbone_starts_from_torchvisions_weights_and_others_are_refused(cli, monkeypatch):
    weights = models.resnet18().state_dict()
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: weights)
    run = train(backbone="torchvision:resnet18:DEFAULT", lr=1e-12, max_steps=1)
    torch.testing.assert_close(capsbench.load(run.run_id).network.stem.stages[0].weight, weights["conv1.weight"])
    assert "Unknown convolutional network" in cli("run", *tiny(backbone="torchvision:vit_b_16"), code=1).err
    assert "weights V9" in cli("run", *tiny(backbone="torchvision:resnet18:V9"), code=1).err
    with pytest.raises(UserError, match="torchvision:resnet18"):
        train(backbone=models.squeezenet1_1())

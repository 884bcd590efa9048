"""Defaults that keep a user's data private and their results right."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import capsbench
from capsbench import UserError
from capsbench.data.catalog import forget_own_data, load_dataset
from capsbench.extensions.finding import builtin_source
from capsbench.records.folders import RunFolder
from capsbench.runs.resolve import resolve

from helpers import RUNS, train


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def read(dataset, **choices):
    forget_own_data()
    return load_dataset(resolve({"dataset": str(dataset), **choices}), Path("data"))


def read_arrays(choices=None, **arrays):
    np.savez("own.npz", **arrays)
    return read("own.npz", **choices or {})


def write_images(paths):
    for path, pixels in zip(paths, noise(len(paths), 12, 12), strict=True):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def test_the_site_shows_no_image_or_path_of_a_users_data_unless_asked(cli):
    np.savez("private.npz", x=noise(40, 24, 24), y=np.arange(40) % 2)
    run = train(dataset=str(Path("private.npz").resolve()))
    picture = RunFolder(RUNS / run.run_id).read_couplings(run).examples[0].picture
    for flags, is_shown in (([], False), (["--own-images"], True)):
        cli("report", "--out", out := Path(f"site-{is_shown}"), "--results-dir", RUNS.resolve(), *flags)
        text = b"".join(file.read_bytes() for file in out.rglob("*.*")).decode(errors="replace")
        assert (picture[40:100] in text) == is_shown and str(Path.cwd()) not in text


@pytest.mark.parametrize("form", ["arrays", "labels", "pixels"])
def test_subjects_stay_on_one_side_unless_the_user_says(form):
    patients = np.arange(120) // 4
    if form == "arrays":
        np.savez(source := "own.npz", x=noise(120, 8, 8), y=patients % 2, patient_id=patients)
    elif form == "labels":
        write_images([f"own/{n}.png" for n in range(120)])
        lines = [f"{n}.png,{'ab'[own % 2]},p{own}" for n, own in enumerate(patients)]
        Path(source := "own", "labels.csv").write_text("\n".join(["file,label,patient_id", *lines]))
    else:
        header = ",".join(["patient_id", "label", *(f"pixel{n}" for n in range(64))])
        np.savetxt(
            source := "own.csv", np.c_[patients, patients % 2, noise(120, 64)], "%d", ",", header=header, comments=""
        )
    dataset = read(source)
    units = dataset.units.split([len(own.labels) for own in (dataset.train, dataset.validation, dataset.test)])
    assert dataset.origin.group == "patient_id" and sum(len(own.unique()) for own in units) == 30
    assert len(read(source, group="none").units.unique()) == 120


def test_given_splits_that_share_a_subject_are_refused_by_name():
    x, y, subjects = noise(40, 8, 8), np.arange(40) % 2, np.array([f"p{n // 4}" for n in range(40)])
    arrays = {
        f"{name}_{split}": own[part]
        for name, own in {"x": x, "y": y, "patient": subjects}.items()
        for split, part in {"train": slice(30), "test": slice(30, None)}.items()
    }
    with pytest.raises(UserError, match="patient p7 is in both the training and the test split"):
        read_arrays(**arrays)
    assert len(read_arrays({"group": "none"}, **arrays).test.labels) == 10


def test_a_copy_of_a_test_image_is_not_trained_on():
    x, y = noise(40, 8, 8), np.arange(40) % 2
    dataset = read_arrays(x_train=x[:34], y_train=y[:34], x_test=x[30:], y_test=y[30:])
    assert (len(dataset.train.labels), len(dataset.test.labels), dataset.origin.copies) == (30, 10, 0)


def test_a_run_of_format_3_keeps_the_splits_that_it_had(cli, monkeypatch):
    x, y = noise(40, 24, 24).astype(np.uint16) * 16, np.arange(40) % 2
    np.savez("own.npz", x_train=x[:34], y_train=y[:34], patient_train=np.arange(34) // 2, x_test=x[30:], y_test=y[30:])
    with monkeypatch.context() as patch:
        patch.setattr("capsbench.api.train.resolve", lambda *own: resolve(*own).model_copy(update={"as_given": True}))
        file = RunFolder(RUNS / (run := train(dataset="own.npz")).run_id).record
    fields = json.loads(file.read_text()) | {"format_version": 3}
    assert fields["settings"].pop("as_given") and run.data.test_copies
    file.write_text(json.dumps(fields))
    cli("evaluate", run.run_id, "--probe", "fgsm", "--no-mlflow")


def test_a_module_beside_a_router_is_part_of_its_runs_name(monkeypatch):
    Path("mine.py").write_text(builtin_source("router", "none") + "\nimport near\n")
    Path("near.py").write_text("from far import GAIN\n")
    monkeypatch.syspath_prepend(Path.cwd())
    names = []
    for text in ("GAIN = 1", "GAIN = 1  # a comment", "GAIN = 2"):
        Path("far.py").write_text(text)
        names.append(resolve({"router": "mine.py"}).run_id)
    del sys.modules["near"], sys.modules["far"]
    assert names[0] == names[1] != names[2]


@pytest.mark.parametrize("last", ["Total", "Grand total:", "Average"])
def test_a_spreadsheets_last_row_is_no_image(last):
    rows = [
        ["label", *(f"p{n}" for n in range(64))],
        *([("cat", "None")[n % 2], *own] for n, own in enumerate(noise(20, 64))),
    ]
    Path("own.csv").write_text("\n".join(",".join(map(str, row)) for row in [*rows, [last, *[4734] * 64]]))
    dataset = read("own.csv")
    assert dataset.classes == ("None", "cat") and dataset.origin.scale is None


def test_twin_labels_are_refused_unless_they_differ():
    arrays = {"x": noise(20, 8, 8), "y": np.array(["cat", "CAT"] * 10)}
    with pytest.raises(UserError, match="'CAT' and 'cat' look like one class"):
        read_arrays(**arrays)
    assert read_arrays({"exact_labels": True}, **arrays).classes == ("CAT", "cat")


def write_parquet(*files):
    datasets = pytest.importorskip("datasets")
    for file, x in zip(files, noise(len(files), 12, 8, 8), strict=True):
        columns = {"image": x.tolist(), "fine_label": [0, 1, 2] * 4, "coarse_label": [0, 1] * 6}
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        datasets.Dataset.from_dict(columns).to_parquet(file)


def test_parquet_files_are_not_merged_and_a_flag_chooses_their_labels():
    write_parquet(*(f"hub/digits/{split}-0000{n}-of-00002.parquet" for split in ("train", "test") for n in (0, 1)))
    with pytest.raises(UserError, match="--label-column"):
        read("hub")
    assert [len(read("hub", label_column=name).classes) for name in ("fine_label", "coarse_label")] == [3, 2]
    write_parquet("hub/digits/extra-00000-of-00001.parquet")
    with pytest.raises(UserError, match="extra, test, train are not"):
        read("hub")
    write_parquet("hub/numbers/train-00000-of-00001.parquet")
    with pytest.raises(UserError, match="configurations: digits, numbers"):
        read("hub")


def test_a_flag_chooses_a_tables_labels(cli):
    write_images([f"own/{n}.png" for n in range(24)])
    Path("own/labels.csv").write_text("\n".join(["file,label,genus", *(f"{n}.png,{n % 3},{n % 2}" for n in range(24))]))
    assert "classes    2," in cli("data", "own", "--label-column", "genus").out
    assert "genus" in cli("data", "own", "--label-column", "genuss", code=1).err


def test_emnist_is_upright():
    x, folder = noise(20, 28, 28), Path("data/EMNIST/raw")
    folder.mkdir(parents=True)
    for split in ("train", "test"):
        for kind, array in {"images-idx3": x.transpose(0, 2, 1), "labels-idx1": np.arange(20, dtype="u1") % 2}.items():
            header = np.array([0x800 + array.ndim, *array.shape], ">i4")
            (folder / f"emnist-digits-{split}-{kind}-ubyte").write_bytes(header.tobytes() + array.tobytes())
    assert (read("torchvision:EMNIST:digits").test.images[..., 0].numpy() == x).all()


def test_tiny_imagenets_validation_images_are_labelled_by_its_text_file():
    names = [f"val_{n}.png" for n in range(6)]
    write_images(
        [f"own/train/n{n % 2}/images/{n}.png" for n in range(20)] + [f"own/val/images/{name}" for name in names]
    )
    Path("own/val/val_annotations.txt").write_text(
        "".join(f"{name}\tn{n // 4}\t0\t1\t9\t9\n" for n, name in enumerate(names))
    )
    assert read("own").test.labels.tolist() == [0, 0, 0, 0, 1, 1]


def test_fault_45_no_axis_is_guessed_from_its_size():
    model, y = capsbench.load("example"), np.arange(20) % 2
    assert [len(model.predict(noise(*shape))) for shape in ((3, 28, 28), (28, 28, 28), (28, 28, 3))] == [3, 28, 1]
    with pytest.raises(UserError, match="three grey images or one in colour"):
        model.predict(noise(3, 64, 64))
    for shape in ((64, 8, 8), (8, 8, 64)):
        assert read_arrays(x=noise(20, *shape), y=y).train.images.shape[1:] == (8, 8, 64)
    with pytest.raises(UserError, match="first or last"):
        read_arrays(x=noise(20, 13, 9, 8), y=y)
    assert read_arrays(x=noise(20, 13, 9, 8), y=y, channels="first").train.images.shape[1:] == (9, 8, 13)


def test_fault_46_the_pixels_scale_is_part_of_a_runs_name():
    x, y = noise(40, 24, 24).astype(np.uint16) * 16, np.arange(40) % 2
    deep, unit = (train(dataset=(own, y)) for own in (x, x / x.max()))
    assert deep.run_id != unit.run_id


@pytest.mark.parametrize("shape", [(1, 150), (150,)])
def test_fault_49_signals_train(shape):
    y = np.arange(100) % 2
    x = np.sin(np.arange(150) * (0.2 + y[:, None])) + noise(100, 150) / 255
    run = train(dataset=(x.reshape(100, *shape), y), max_steps=40)
    assert run.metrics.test_accuracy == 1 and len(capsbench.load(run.run_id).predict(x[:5].reshape(5, *shape))) == 5

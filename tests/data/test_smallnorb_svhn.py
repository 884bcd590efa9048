"""On files written here in the published layouts, served by a mirror."""

import gzip
import hashlib
import io
import struct
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from capsbench.variants.datasets import smallnorb, svhn
from scipy.io import savemat

import capsbench

from helpers import load, noise, tiny, train


def publish(monkeypatch, checksums, name, path, content):
    file = Path("no-mirror", path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    monkeypatch.setitem(checksums, name, hashlib.md5(content).hexdigest())


@pytest.fixture
def norb(monkeypatch):
    """A pair's left eye shows its instance, elevation and azimuth in three bands; its right eye shows its class."""
    for part, instances in (("training", (4, 9)), ("testing", (0,))):
        views = np.array(list(product(range(5), instances, (0, 2, 3), (0, 6, 30))), "<i4")
        pairs = np.stack([views[:, 1:].repeat(32, 1), views[:, :1].repeat(96, 1)], 1)[..., None].repeat(96, 3)
        arrays = {"dat": pairs.astype("u1"), "cat": views[:, 0], "info": np.pad(views[:, 1:], ((0, 0), (0, 1)))}
        for kind, array in arrays.items():
            sizes = [*array.shape, 1, 1][: max(3, array.ndim)]
            header = struct.pack(f"<{2 + len(sizes)}i", 0x1E3D4C55 if kind == "dat" else 0x1E3D4C54, array.ndim, *sizes)
            (name,) = (name for name in smallnorb.CHECKSUMS if name.endswith(f"{part}-{kind}"))
            content = gzip.compress(header + array.tobytes(), 1)
            publish(monkeypatch, smallnorb.CHECKSUMS, name, f"smallNORB/smallnorb-{name}.mat.gz", content)


def shown(split, band):
    assert (split.images[:, 0, 0, 1] == split.labels).all()
    return set(split.images[:, 16 * band, 0, 0].tolist())


def test_smallnorb_validates_on_whole_toys_and_keeps_novel_views_out_of_training(norb, tmp_path):
    whole = load("smallnorb", tmp_path / "data")
    assert whole.train.images.shape == (45, 48, 48, 2) and whole.unfamiliar is None
    assert [shown(split, 0) for split in (whole.train, whole.validation, whole.test)] == [{4}, {9}, {0}]
    for name, band, familiar, novel in (("elevation", 1, {0, 2}, {3}), ("azimuth", 2, {0, 30}, {6})):
        data = load(f"smallnorb-{name}", tmp_path / "data")
        splits = (data.train, data.validation, data.test, data.unfamiliar.take(None))
        assert [shown(split, band) for split in splits] == [familiar, familiar, familiar, novel]


def test_fault_38_smallnorb_is_found_unzipped_and_is_the_same_data(norb, monkeypatch):
    zipped = train(dataset="smallnorb")
    Path("plain/norb").mkdir(parents=True)
    for name in smallnorb.CHECKSUMS:
        content = gzip.decompress(Path(f"no-mirror/smallNORB/smallnorb-{name}.mat.gz").read_bytes())
        Path(f"plain/norb/smallnorb-{name}.mat").write_bytes(content)
        monkeypatch.setitem(smallnorb.UNZIPPED, name, hashlib.md5(content).hexdigest())
    monkeypatch.setenv("CAPSBENCH_MIRROR", Path("absent").resolve().as_uri())
    plain = train(dataset="smallnorb", data_dir="plain", results_dir="other")
    assert (plain.run_id, plain.weights_sha256) == (zipped.run_id, zipped.weights_sha256)


def test_matrix_capsules_run_on_stereo_pairs(norb, cli):
    run = train(dataset="smallnorb-azimuth", preset="matrix-small", hidden_types=2)
    assert (run.data.image, run.data.test_images, run.matched.mark) == ((2, 32, 32), 15, 0.963)
    assert len(cli("inspect", train(dataset="smallnorb").run_id).out.split()) == 4
    assert len(capsbench.load(run.run_id).predict(list(Path("results").rglob("confusion.png")))) == 1


def test_svhn_has_its_zeros_as_tens_and_is_verified(monkeypatch, cli, tmp_path):
    images = np.stack([noise(number, 3, 32) for number in range(20)])
    for name in svhn.CHECKSUMS:
        savemat(file := io.BytesIO(), {"X": images.transpose(1, 2, 3, 0), "y": np.arange(20)[:, None] % 10 + 1})
        publish(monkeypatch, svhn.CHECKSUMS, name, name, file.getvalue())
    with monkeypatch.context() as patch:
        patch.setitem(svhn.CHECKSUMS, name, "another")
        assert "published MD5" in cli("run", *tiny(dataset="SVHN"), code=1).err and not Path("data", name).exists()
    test = load("svhn", tmp_path / "data").test
    assert np.array_equal(test.images, images) and test.labels[:10].tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 9, 0]

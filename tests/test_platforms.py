"""What macOS and Windows need, as far as Linux can show it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from capsbench import UserError, files
from capsbench.kernels import native
from capsbench.model.networks import place
from capsbench.training.device import require_gradients_of_cpu

from helpers import ROOT, training


def test_p1_mps_gets_contiguous_weights(monkeypatch):
    network = training(backbone="resnet").network
    monkeypatch.setattr(network, "to", lambda device: network)
    assert not all(parameter.is_contiguous() for parameter in place(network, torch.device("cpu")).parameters())
    assert all(parameter.is_contiguous() for parameter in place(network, torch.device("mps")).parameters())


def test_p1_a_gradient_that_is_not_the_cpus_is_refused(monkeypatch):
    network, images = training().network, torch.rand(4, 1, 24, 24)
    require_gradients_of_cpu(network, images)
    network.router.vote_scale = 2  # wrong, until it is moved to the CPU
    monkeypatch.setattr(type(network), "cpu", lambda own: delattr(own.router, "vote_scale") or own)
    with pytest.raises(UserError, match="is not the CPU's"):
        require_gradients_of_cpu(network, images)


def test_a_file_that_is_being_read_is_replaced_a_moment_later(monkeypatch):
    refusals, replace = [PermissionError(13, "in use")] * 3, Path.replace

    def as_on_windows(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", as_on_windows), monkeypatch.setattr(files, "PATIENCE_SECONDS", 60)
    files.write_atomically(Path("record.json"), b"new")
    assert Path("record.json").read_bytes() == b"new" and not refusals


@pytest.mark.skipif(not native.libraries(), reason="needs the native kernels")
def test_p3_libraries_of_another_system_are_passed_over(monkeypatch):
    ours = native.libraries()
    monkeypatch.setattr(native, "SOURCES", shutil.copytree(native.SOURCES, Path("c").resolve()))
    for library in list(Path("c").glob("baseline_*")):
        library.with_name(f"{library.name.partition('.')[0]}.cp312-win_amd64.pyd").write_bytes(b"MZ")
    assert native.libraries.__wrapped__().keys() == ours.keys()
    monkeypatch.setattr(native, "SOURCES", Path("spoilt").resolve())
    shutil.copytree("c", "spoilt", copy_function=lambda a, b: shutil.copy(a, b) if a[-2] == "." else Path(b).touch())
    assert native.libraries.__wrapped__() == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "magic", "count"), [("x86_64-windows", b"MZ", 3), ("aarch64-macos", b"\xcf\xfa", 1)]
)
def test_p4_the_kernels_build_for_other_systems(target, magic, count):
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", Path.cwd(), "--build-temp", Path.cwd()]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"CAPSBENCH_TARGET": target}, capture_output=True, text=True
    )
    built = [file.read_bytes() for file in Path("capsbench/kernels/c").glob("*.so")]
    assert [library[:2] for library in built] == [magic] * count, done.stderr[-3000:]
    for library in built:
        assert all(f"capsbench_{name}".encode() in library for name in ("route", "multiply", "convolve"))
        assert b"libomp" not in library and b"pthread-1.dll" not in library

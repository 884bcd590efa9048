"""A run's speed counts only if no other work had its device."""

import os
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from capsbench.training import contention

from helpers import records, tables_of, train

Times = namedtuple("Times", "user nice idle guest")


@pytest.mark.parametrize(("others", "is_shared"), [(0.1, False), (1, True)])
def test_other_work_on_the_processors_is_seen_and_keeps_the_speed_out_of_tables(monkeypatch, others, is_shared):
    clock = SimpleNamespace(now=0)

    def monotonic():
        clock.now += 10
        return clock.now

    def cpu_times():  # the run itself keeps one of the four processors busy
        return Times(clock.now, others * clock.now, (3 - others) * clock.now, clock.now)

    monkeypatch.setattr(contention, "OTHERS_SHARE", 0.15)
    monkeypatch.setattr(contention, "time", SimpleNamespace(monotonic=monotonic, process_time=lambda: clock.now))
    monkeypatch.setattr(contention, "psutil", SimpleNamespace(cpu_times=cpu_times, cpu_count=lambda: 4))
    assert train().environment.hardware.shared == is_shared
    assert any(name.startswith("throughput") for name in tables_of(records())) != is_shared


@pytest.mark.skipif(os.name == "nt", reason="the stand-in is a shell script")
@pytest.mark.parametrize(("script", "is_shared"), [("echo 1", False), ("echo 1; echo 2", True), ("exit 9", False)])
def test_another_process_on_the_card_is_seen(monkeypatch, script, is_shared):
    Path("nvidia-smi").write_text(f'#!/bin/sh\n[ "$1" = --id=GPU-abc ] || exit 1\n{script}')
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda card: SimpleNamespace(uuid="abc"))
    assert contention.Contention(torch.device("cuda")).is_felt() == is_shared

"""The time from typing `capsbench run` to the end of its first step."""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from capsbench.bench.workload import random_dataset
from capsbench.records.bench import Measurement
from capsbench.records.folders import read_runs
from capsbench.settings.choices import Choices
from capsbench.settings.wording import flags_for

POLL_SECONDS = 0.05


def first_step_seconds(choices: Choices, measurement: Measurement, device: torch.device) -> float | None:
    """In a new process, with the caches that this one has warmed. None if that run fails."""
    images, labels = (tensor.numpy() for tensor in random_dataset(measurement.size).train)
    with TemporaryDirectory() as scratch:
        data = Path(scratch, "random.npz")
        np.savez(data, x_train=images, y_train=labels, x_test=images, y_test=labels)
        command = [sys.executable, "-m", "capsbench", "run", "--device", str(device), "--results-dir", scratch]
        command += flags_for(choices | {"dataset": str(data), "max_steps": 1, "validation": False})
        command.append("--compile" if measurement.path == "compiled" else "--no-compile")
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not _has_stepped(Path(scratch)):
                time.sleep(POLL_SECONDS)
            seconds = time.perf_counter() - start
            process.kill()
        return seconds if _has_stepped(Path(scratch)) else None


def _has_stepped(results_dir: Path) -> bool:
    return any(record.step for record in read_runs(results_dir)[0].values())

"""Whether other work uses a run's device, so that its speed says little."""

import subprocess
import time
from contextlib import suppress

import psutil
import torch

OTHERS_SHARE = 0.15  # of all the processors' time
LEAST_SECONDS = 0.5  # the system counts in ticks, so a shorter time tells nothing
CARD_SECONDS = 30  # between looks at a card
IDLE = ("idle", "iowait", "guest", "guest_nice", "interrupt", "dpc")  # the last four are counted within others


class Contention:
    """From its making on."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.began, self.others = device, time.monotonic(), _others_seconds()
        self.next_look, self.has_company = self.began, False

    def is_felt(self) -> bool:
        now = time.monotonic()
        if self.device.type != "cuda":
            capacity = max(now - self.began, LEAST_SECONDS) * (psutil.cpu_count() or 1)
            return _others_seconds() - self.others > OTHERS_SHARE * capacity
        if now >= self.next_look and not self.has_company:
            self.next_look, self.has_company = now + CARD_SECONDS, _processes_on(self.device) > 1
        return self.has_company


def _others_seconds() -> float:
    """That the processors have worked for other processes."""
    return (
        sum(seconds for kind, seconds in psutil.cpu_times()._asdict().items() if kind not in IDLE) - time.process_time()
    )


def _processes_on(card: torch.device) -> int:
    uuid = torch.cuda.get_device_properties(card).uuid
    query = ["nvidia-smi", f"--id=GPU-{uuid}", "--query-compute-apps=pid", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):  # nothing that is only measured may fail a run
        return len(subprocess.check_output(query, timeout=10).splitlines())
    return 0

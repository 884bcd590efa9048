"""Running the checkout's CUDA tests for a limited time. As a plug-in of pytest, it notes each outcome at once."""

import os
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from capsbench.console import say
from capsbench.files import make_writable_folder
from capsbench.records.archive import Checks
from capsbench.records.folders import read_document, write_document
from capsbench.runs.environment import environment
from capsbench.settings.definition import digest
from capsbench.stop import Stop

CHECKOUT = Path(__file__).parents[2]
CRASHED = "its process crashed"


def run_cuda_tests(results_dir: Path, device: torch.device, deadline: float) -> Checks | None:
    """Those that have not run yet with this code on this hardware."""
    if not ((CHECKOUT / "tests/training/test_cuda.py").exists() and all(map(find_spec, ("pytest", "hypothesis")))):
        say("The CUDA tests cannot run: they need a checkout, pytest and hypothesis.")
        return None
    here = environment(device)
    checks = Checks(hardware=here.hardware.label, code=here.code)
    path = results_dir.resolve() / "checks" / f"{digest([checks.hardware, here.code['source_sha256']])[:12]}.json"
    make_writable_folder(path.parent)
    checks = read_document(Checks, path) if path.exists() else checks
    write_document(path, checks)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    card = "" if device.type != "cuda" else visible.split(",")[device.index] if visible else str(device.index)
    if not checks.complete:
        command = [sys.executable, "-m", __name__, str(path), str(deadline)]
        subprocess.run(command, cwd=CHECKOUT, env=os.environ | {"CUDA_VISIBLE_DEVICES": card}, stdout=sys.__stderr__)
    return read_document(Checks, path)


class Noter:
    def __init__(self, path: Path, stop: Stop) -> None:
        self.path, self.stop, self.checks = path, stop, read_document(Checks, path)

    def pytest_runtestloop(self, session: Any) -> None:
        session.items[:] = [item for item in session.items if item.nodeid not in self.checks.outcomes]
        self.session = session

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._note(report.nodeid, _cause(report))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._note(nodeid, CRASHED)  # until it says otherwise

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._note(report.nodeid, _cause(report) if report.failed else report.outcome)
        self.session.shouldstop = self.stop.requested and "the time is up"

    def _note(self, test: str, outcome: str) -> None:
        self.checks.outcomes[test] = outcome
        write_document(self.path, self.checks)


def _cause(report: Any) -> str:
    lines = [line for line in report.longreprtext.splitlines() if line.startswith("E ")]
    return " ".join(" ".join(lines).replace(str(CHECKOUT), ".").split())[:500] or "failed"


def _main(arguments: Sequence[str]) -> None:
    import pytest

    with Stop(float(arguments[1])).on_signals() as stop:
        noter = Noter(Path(arguments[0]), stop)
        files = ["tests/kernels", "tests/training/test_cuda.py"]
        status = pytest.main(["-q", "-m", "cuda", "-p", "no:cacheprovider", *files], [noter])
    noter.checks.complete = status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    write_document(noter.path, noter.checks)


if __name__ == "__main__":
    _main(sys.argv[1:])

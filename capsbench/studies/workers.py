"""Training a study's runs on this machine: in this process, or in workers.

A worker lives on from run to run, so data and kernels are reused. One that fails or is killed
is replaced, so it cannot take the next run down with it.
"""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import torch
from filelock import Timeout
from loky import BrokenProcessPool, ProcessPoolExecutor
from rich.progress import Progress, TaskID

from capsbench.console import say
from capsbench.errors import UserError, describe
from capsbench.kernels.backends import notice_if_not_built
from capsbench.records.folders import RunFolder
from capsbench.records.schema import Record
from capsbench.records.status import state_of
from capsbench.runs.run import Busy, Runtime, new_record, record_failure, run
from capsbench.settings.definition import Settings
from capsbench.stop import Stop, Stopped

ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}  # loky would take the data that a worker keeps for a leak


class Watcher:
    """Shows progress, and hands each record that it sees to `mirror`. Workers never touch MLflow."""

    def __init__(self, total: int, bar: Progress, mirror: Callable[[RunFolder, Record], None]) -> None:
        self.total, self.bar, self.mirror = total, bar, mirror
        self.ended = 0
        self.overall = bar.add_task("All runs", total=total)
        self.tasks: dict[RunFolder, TaskID] = {}

    def look(self, folders: Iterable[RunFolder]) -> None:
        under_way = 0.0
        for folder in folders:
            if (record := self._read(folder)) and record.status == "running":
                if folder not in self.tasks:
                    self.tasks[folder] = self.bar.add_task("", total=record.total_steps, completed=record.step)
                doing = f"{record.settings.method} on {record.settings.dataset}, {record.place}"
                self.bar.update(self.tasks[folder], completed=record.step, description=doing)
                under_way += record.step / record.total_steps
                self.mirror(folder, record)
        self.bar.update(self.overall, completed=self.ended + under_way)

    def close(self, folder: RunFolder) -> None:
        self.ended += 1
        if folder in self.tasks:
            self.bar.remove_task(self.tasks.pop(folder))
        if record := self._read(folder):
            state, detail = state_of(folder, record)
            say(f"[{self.ended}/{self.total}] {record.run_id}  {record.title}: {state}, {detail}")
            for warning in record.warnings.values():
                say(f"  Warning: {warning}")
            self.mirror(folder, record)

    def _read(self, folder: RunFolder) -> Record | None:
        with suppress(UserError, OSError):  # the closing summary names a damaged record
            return folder.read()
        return None


class Worker:
    """A pool of one, since a crash breaks a whole pool. loky's processes do not run the user's script again."""

    def __init__(self, runtime: Runtime, threads: int) -> None:
        self.runtime, self.threads = runtime, threads
        self.pool: ProcessPoolExecutor | None = None

    def submit(self, settings: Settings, deadline: float | None) -> Future[str]:
        if self.pool is None:
            listener, self.line = Pipe(duplex=False)
            self.pool = ProcessPoolExecutor(1, initializer=_start, initargs=(self.threads, listener), env=ENVIRONMENT)
        return self.pool.submit(attempt, settings, self.runtime, deadline)

    def ask_to_stop(self) -> None:
        """It saves a checkpoint first. A signal would end it at once on Windows."""
        self.line.send("stop")

    def retire(self, kill: bool = False) -> None:
        if self.pool:
            self.pool.shutdown(kill_workers=kill)
        self.pool = None


def make_workers(runtime: Runtime, devices: Sequence[str], jobs: int) -> list[Worker]:
    slots = [devices[job % len(devices)] for job in range(jobs)]
    threads = max(1, torch.get_num_threads() // max(1, jobs))
    return [
        Worker(replace(runtime, device=device, shared_device=runtime.shared_device or slots.count(device) > 1), threads)
        for device in slots
    ]


@contextmanager
def retiring(workers: Sequence[Worker]) -> Iterator[Sequence[Worker]]:
    has_failed = True
    try:
        yield workers
        has_failed = False
    finally:
        for worker in workers:
            worker.retire(kill=has_failed)


def run_here(runs: Sequence[Settings], runtime: Runtime, stop: Stop, watcher: Watcher) -> None:
    """A failure is recorded, and then raised."""
    queue = deque(runs)
    with suppress(Stopped):
        while queue and not stop.requested:
            folder = runtime.folder(settings := queue.popleft())
            try:
                run(settings, runtime, stop, lambda record: watcher.look([runtime.folder(record.settings)]))
                watcher.close(folder)
            except Busy:
                queue.append(settings)


def run_in_workers(runs: Sequence[Settings], workers: Sequence[Worker], stop: Stop, watcher: Watcher) -> None:
    if runs and any(worker.runtime.device == "cpu" for worker in workers):
        notice_if_not_built()
    queue, idle = deque(runs), list(workers)
    active: dict[Future[str], tuple[Worker, Settings]] = {}
    while active or (queue and not stop.requested):
        while idle and queue and not stop.requested:
            worker, settings = idle.pop(0), queue.popleft()
            active[worker.submit(settings, stop.deadline)] = worker, settings
        for worker, _ in active.values() if stop.signal_number else ():
            worker.ask_to_stop()
        for future in wait(active, timeout=1, return_when=FIRST_COMPLETED).done:
            worker, settings = active.pop(future)
            outcome = _outcome(future, worker, settings, stop)
            idle.append(worker)
            if outcome == "busy":
                queue.append(settings)  # come back to it: the other process may yet die
            else:
                watcher.close(worker.runtime.folder(settings))
        watcher.look(worker.runtime.folder(settings) for worker, settings in active.values())


def attempt(settings: Settings, runtime: Runtime, deadline: float | None) -> str:
    """One run, in a worker. Its record holds the details of the outcome."""
    try:
        with Stop(deadline).on_signals() as stop:
            return run(settings, runtime, stop).status
    except Busy:
        return "busy"
    except Stopped:
        return "stopped"
    except Exception as error:
        if not runtime.folder(settings).unfinished.exists():  # the disk could not take the cause
            say(f"{settings.run_id} failed: {describe(error)}")
        return "failed"


def _outcome(future: Future[str], worker: Worker, settings: Settings, stop: Stop) -> str:
    try:
        outcome = future.result()
    except BrokenProcessPool:
        outcome = "stopped" if stop.requested else "failed"
        folder = worker.runtime.folder(settings)
        with suppress(Timeout, OSError), folder.lock().acquire(timeout=1):
            record = folder.read() or new_record(settings)
            if outcome == "failed" and not record.is_final:
                record_failure(folder, record, "Its process crashed or was killed, perhaps for lack of memory.")
    if outcome == "failed":
        worker.retire()
    return outcome


def _start(threads: int, line: Connection) -> None:
    def listen() -> None:
        with suppress(EOFError, OSError):
            while line.recv():
                signal.raise_signal(signal.SIGTERM)
        os._exit(1)  # the line ends with the process that started this one

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=listen, daemon=True).start()
    torch.set_num_threads(threads)

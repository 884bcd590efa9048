"""Stopping at a safe point, on a signal or at a deadline."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Stopped(KeyboardInterrupt):
    """The work is saved. This is no failure, and passes handlers of `Exception`."""

    def __init__(self, signal_number: int | None) -> None:
        super().__init__(signal_number)
        self.exit_status = 128 + signal_number if signal_number else 0
        self.advice = "The same command resumes from here."


class Stop:
    def __init__(self, deadline: float | None = None) -> None:
        self.deadline = deadline  # as `time.time()`, so that other processes can share it
        self.signal_number: int | None = None

    @property
    def requested(self) -> bool:
        return self.signal_number is not None or (self.deadline is not None and time.time() > self.deadline)

    def check(self) -> None:
        if self.requested:
            raise Stopped(self.signal_number)

    @contextmanager
    def on_signals(self) -> Iterator["Stop"]:
        """Ctrl-C, SIGTERM and a closed terminal ask for a stop. A second Ctrl-C stops at once."""

        def ask(number: int, _: FrameType | None) -> None:
            if number == self.signal_number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal_number = number

        signals = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            signals.append(signal.SIGHUP)
        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, ask) for number in signals if is_main}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

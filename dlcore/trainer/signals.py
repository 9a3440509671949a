"""Ctrl-C and SIGTERM, held back until training is between two steps."""

import signal
import threading
from typing import Any, Self

from dlcore.core.job import job


class Signals:
    """Notes the first signal, for `agree`. A second one acts at once, as it normally would."""

    def __init__(self) -> None:
        self.caught: signal.Signals | None = None
        self._noted = 0
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._before[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, error: object, *details: object) -> None:
        self._restore()
        if error is None:
            self.agree()

    def agree(self, is_due: bool = False) -> bool:
        """Whether any rank has had a signal, or `is_due`. The signal becomes `caught` on all."""
        most = job.most(self._noted or is_due)
        if most > 1:  # which both signals' numbers are
            self.caught = signal.Signals(most)
        return most > 0

    def _restore(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        self._noted = number
        self._restore()

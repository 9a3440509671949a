"""Ctrl-C and SIGTERM, held back until training is between two steps."""

import signal
import threading
from typing import Any, Self


class Signals:
    """Notes the first signal in `caught`. A second one acts at once, as it normally would."""

    def __init__(self) -> None:
        self.caught: signal.Signals | None = None
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._before[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        self.caught = signal.Signals(number)
        self.__exit__()

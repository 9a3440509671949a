"""What a run prints."""

import sys
from typing import Any

from dlcore.core.job import job
from dlcore.pages import is_interactive, is_notebook
from dlcore.trainer.history import scores_of


class Display:
    """Lines on standard output and, where someone is watching, a progress bar."""

    def __init__(self, verbose: bool) -> None:
        self.verbose = verbose
        self._bar: Any = None

    def say(self, topic: str, text: str) -> None:
        if self.verbose:
            print(f"{topic:<9} {text}", flush=True)

    def warn(self, lines: list[str]) -> None:
        for line in lines if job.rank == 0 else ():
            print(f"note: {line}", file=sys.stderr, flush=True)

    def open_bar(self, title: str, done: int, total: int) -> None:
        is_watched = sys.stderr.isatty() or is_interactive()
        if self.verbose and is_watched and not is_notebook():  # which has its own, by the curves
            from tqdm import tqdm

            self._bar = tqdm(desc=title, initial=done, total=total, unit="batch", leave=False)

    def advance(self, done: int, loss: float) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
            self._bar.update(done - self._bar.n)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def epoch(self, line: dict[str, Any], epochs: int) -> None:
        parts = [f"{line['epoch']:>{len(str(epochs))}}/{epochs}"]
        parts += map(" ".join, scores_of(line).items())
        self.say("epoch", "  ".join([*parts, f"{line['images_per_second']:,.0f} images/s"]))

"""Working through many files in threads."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from dlcore.backends.threads import decoding_threads
from dlcore.data.images import UnreadableError
from dlcore.pages import is_notebook

Result = TypeVar("Result")
TASK_FILES = 8


def for_each_file(
    work: Callable[[str], Result], paths: Sequence[str], title: str
) -> Iterator[Result | UnreadableError]:
    """Each file's result or fault, in order. Only a few wait at a time, so memory stays flat."""
    if not paths:
        return
    from tqdm import tqdm

    def attempt(path: str) -> Result | UnreadableError:
        try:
            return work(path)
        except UnreadableError as error:
            return error

    def task(start: int) -> list[Result | UnreadableError]:
        return [attempt(path) for path in paths[start : start + TASK_FILES]]

    threads = decoding_threads()
    pending: deque[Future[list[Result | UnreadableError]]] = deque()
    hidden = False if is_notebook() else None  # None: unless it goes to a terminal
    bar = tqdm(desc=title, total=len(paths), unit="image", delay=1, leave=False, disable=hidden)
    with bar, ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(paths), TASK_FILES):
            pending.append(pool.submit(task, start))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
                bar.update(TASK_FILES)
        while pending:
            yield from pending.popleft().result()

"""What a run on several ranks adds at its start and its end. Only rank 0 sees the run's folder."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from dlcore import ranks
from dlcore.core.errors import InputError
from dlcore.core.job import job
from dlcore.data import Dataset
from dlcore.nn.normalization import BatchNorm
from dlcore.trainer.checkpoint import Progress
from dlcore.trainer.history import History
from dlcore.trainer.loop import Loop
from dlcore.trainer.settings import checked

Options = dict[str, Any]
OWN = ("data", "threads")  # machines may differ in these
FIRST_ONLY = ("config", "out", "verbose", "tensorboard")


def agreed_options(given: Options, complete: Callable[[Options], Options]) -> Options:
    """What rank 0 makes of the options, with its config file and the run that it resumes."""
    if job.size == 1:
        return complete(given)
    given = checked(given)
    job.check_same(**{name: x for name, x in given.items() if name not in (*OWN, *FIRST_ONLY)})
    options = checked(job.first(None if job.rank else complete(given)))
    if job.rank:
        options = {name: x for name, x in options.items() if name not in FIRST_ONLY}
        options |= {name: given[name] for name in OWN if name in given} | {"verbose": False}
    return options


def start_together(loop: Loop, dataset: Dataset) -> None:
    """Give all ranks what rank 0 has made, or has read from its checkpoint."""
    if job.size == 1:
        return
    images = [loop.count, *(len(labels) for _, labels in loop.validators.values())]
    job.check_same(images=images, data=[dataset.train.fingerprint(), dataset.val.fingerprint()])
    has_norm = any(isinstance(x, BatchNorm) for x in loop.model.named_modules().values())
    if has_norm and loop.stepper.batches.size == 1 < loop.stepper.batch_size:
        raise InputError(
            f"batch norm needs two or more images on each of the {job.size} ranks: raise "
            "batch_size, or use fewer ranks"
        )
    state, best = loop.model.state(), loop.progress.best_weights
    ranks.broadcast([*state.values(), *loop.stepper.state().values()])
    loop.progress = Progress(**job.first(vars(replace(loop.progress, best_weights={}))))
    if job.first(bool(best)):
        arrays = {name: best[name] if best else t.numpy() for name, t in state.items()}
        loop.progress.best_weights = {name: job.broadcast(x) for name, x in arrays.items()}


def end_together(history: History) -> History:
    """No rank goes on, or ends the job, before rank 0 has written its files."""
    folder = job.first(history.folder)
    history.folder = Path(folder) if folder else None
    return history

"""The loop over epochs: training, validating, keeping checkpoints and stopping."""

import math
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dlcore.core.errors import DivergedError
from dlcore.core.job import job
from dlcore.core.spec import ceil_div
from dlcore.data.batches import share_of
from dlcore.trainer import tensorfile
from dlcore.trainer.callbacks import Callback
from dlcore.trainer.checkpoint import Arrays, Checkpoints, Progress
from dlcore.trainer.display import Display
from dlcore.trainer.folder import RunFolder
from dlcore.trainer.history import History
from dlcore.trainer.inference import Predictor
from dlcore.trainer.modelfile import about_model, on_host
from dlcore.trainer.recipes import make_schedule
from dlcore.trainer.settings import Settings
from dlcore.trainer.signals import Signals
from dlcore.trainer.step import Stepper
from dlcore.trainer.updates import measuring

LOOK_SECONDS = 0.25  # how often the host reads the loss, which makes it wait for the device


class Stop(Exception):
    """A signal came, and the run is at a point from which it can resume."""


@dataclass
class Loop:
    settings: Settings
    stepper: Stepper
    # Each predictor with its labels: "val", and "holdout" if early stopping may not watch that.
    validators: dict[str, tuple[Predictor, np.ndarray]]
    display: Display
    folder: RunFolder | None
    checkpoints: Checkpoints | None
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        self.model, self.count = self.stepper.model, len(self.stepper.labels)
        self.batches = ceil_div(self.count, self.stepper.batch_size)
        self.updates = ceil_div(self.batches, self.settings.accumulate)  # in an epoch
        self.schedule = make_schedule(self.settings, self.updates * self.settings.epochs)
        self.signals = Signals()
        self.saved_at = time.monotonic()
        self.callbacks: list[Callback] = []
        self.is_called_off = False

    @property
    def epoch(self) -> int:
        """The epoch under way, from 1."""
        return len(self.progress.history) + 1

    def run(self, callbacks: list[Callback]) -> History:
        self.callbacks = callbacks
        with self.signals:
            try:
                if self.progress.history:
                    self._publish(self._weights())  # a kill may have come just after the checkpoint
                while not self._is_over() and not self.signals.agree():
                    self._run_epoch()
            except Stop:
                pass
            finally:
                self.display.close_bar()
                self.stepper.close()
                if self._is_over():
                    self._keep_best()
                for callback in callbacks:
                    callback.on_end(self._history())
        return self._history()

    def _history(self) -> History:
        history = History(map(dict, self.progress.history))
        history.model, history.interrupted_by = self.model, self.signals.caught
        history.folder = self.folder.path if self.folder else None
        return history

    def _is_over(self) -> bool:
        done, patience = self.epoch - 1, self.settings.early_stopping or math.inf
        is_stale = done - self.progress.best_epoch >= patience
        return done >= self.settings.epochs or is_stale or self.is_called_off

    def _run_epoch(self) -> None:
        progress, batches = self.progress, self.stepper.batches
        plan, batches.waited = self.stepper.begin(self.epoch, progress.batches), 0.0
        earlier = progress.seconds
        try:
            self._train(plan)
            loss = float(self.stepper.loss_sum) / self.count
            line = {"epoch": self.epoch, "train_loss": loss, **self._validate()}
            # Reading them stalls a GPU, and the next step's loss would show a fault anyway.
            is_wanted = job.most(bool(self.folder) or self.epoch == self.settings.epochs)
            weights = self._weights() if is_wanted else {}
        except DivergedError:
            raise self._diverged(plan) from None
        line["images_per_second"] = self.count / progress.seconds
        line["data_wait"] = batches.waited / max(progress.seconds - earlier, 1e-9)
        line["lr"] = self.schedule(self.epoch * self.updates - 1)
        line["ranks"] = job.size
        line["update_ratios"], progress.update_ratios = progress.update_ratios, {}
        progress.history.append(line)
        progress.batches, progress.seconds = 0, 0.0
        self._note_best()
        self._save(weights)
        self._publish(weights)
        self.display.close_bar()
        self.display.epoch(line, self.settings.epochs)
        answers = [callback.on_epoch(self._history()) for callback in self.callbacks]
        self.is_called_off = bool(job.most(any(x is True or x is np.True_ for x in answers)))

    def _train(self, plan: np.ndarray) -> None:
        progress, stepper, accumulate = self.progress, self.stepper, self.settings.accumulate
        title = f"epoch {self.epoch}/{self.settings.epochs}"
        self.display.open_bar(title, progress.batches, len(plan))
        first_update = (self.epoch - 1) * self.updates
        since = time.perf_counter()
        for rows, samples in stepper.batches.over(share_of(plan[progress.batches :])):
            update = first_update + progress.batches // accumulate
            progress.batches += 1
            is_last = progress.batches == len(plan)
            is_update = is_last or progress.batches % accumulate == 0
            with self._measuring(is_update and update == first_update + (self.updates - 1) // 2):
                stepper.step(rows, samples, self.schedule(update) if is_update else None)
            if is_update and self.signals.agree(
                is_last or self._is_save_due() or time.perf_counter() - since > LOOK_SECONDS
            ):
                seen = min(progress.batches * plan.shape[1], self.count)
                loss = float(stepper.loss_sum) / seen
                progress.seconds += time.perf_counter() - since
                self.display.advance(progress.batches, loss)
                for callback in self.callbacks:
                    callback.on_progress(self.epoch - 1 + progress.batches / len(plan), loss)
                self._pause()
                since = time.perf_counter()

    def _measuring(self, is_midway: bool) -> AbstractContextManager[None]:
        trained, ratios = self.stepper.optimizer.parameters, self.progress.update_ratios
        return measuring(self.model, trained, ratios) if is_midway else nullcontext()

    def _is_save_due(self) -> bool:
        minutes = (time.monotonic() - self.saved_at) / 60
        return self.signals.caught is not None or minutes >= self.settings.checkpoint_minutes

    def _pause(self) -> None:
        """Between updates: save if it is time, and stop if asked to."""
        if job.most(self._is_save_due()):
            stopping = self.signals.caught
            self._save(self._weights())
            if stopping:
                raise Stop

    def _validate(self) -> dict[str, Any]:
        line: dict[str, Any] = dict.fromkeys(["val_loss", "val_top1", "val_top5"])
        for part, (predictor, labels) in self.validators.items():
            scores = predictor.score(
                labels, lambda: self._pause() if self.signals.agree() else None
            )
            if not math.isfinite(scores["loss"]):
                raise DivergedError
            line |= {f"{part}_{name}": value for name, value in scores.items()}
        return line

    # Divergence

    def _weights(self) -> Arrays:
        """Checked, since a finite loss can still have an infinite gradient."""
        weights = on_host(self.model.state())
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise DivergedError
        return weights

    def _diverged(self, plan: np.ndarray) -> DivergedError:
        kept = self.folder and self.folder.checkpoint.exists() and self.folder.checkpoint
        return DivergedError(
            f"training diverged in epoch {self.epoch}: {self.stepper.explain_divergence(plan)}. "
            f"Lower lr (now {self.settings.lr:g}), or set clip_norm, and start from fresh weights"
            + (f". The last good checkpoint is {kept}" if kept else "")
        )

    # Early stopping

    def _note_best(self) -> None:
        if self.settings.early_stopping:
            watched = "holdout_loss" if "holdout" in self.validators else "val_loss"
            losses = [line[watched] for line in self.progress.history]
            if np.argmin(losses) == len(losses) - 1:
                self.progress.best_epoch = len(losses)
                self.progress.best_weights = {n: t.numpy() for n, t in self.model.state().items()}

    def _keep_best(self) -> None:
        if self.progress.best_weights:
            for name, tensor in self.model.state().items():
                tensor.assign(self.progress.best_weights[name])
            self.display.say("best", f"keeping the weights of epoch {self.progress.best_epoch}")

    # Files. The checkpoint goes first, since the others can be written again from it.

    def _save(self, weights: Arrays) -> None:
        if self.checkpoints:
            self.checkpoints.save(weights, self.stepper.state(), self.progress)
        self.saved_at = time.monotonic()

    def _publish(self, weights: Arrays) -> None:
        if self.folder and self.progress.batches == 0:
            weights = self.progress.best_weights or weights
            tensorfile.write(self.folder.model, weights, about_model(self.model))
            self.folder.write_metrics(self.progress.history)

"""The compiled training step: gather, augment, forward, backward, update and add up the loss."""

from typing import Any

import numpy as np

from dlcore import nn, ranks
from dlcore.compiler import compile
from dlcore.core import context
from dlcore.core.autograd import grad
from dlcore.core.executor import executor
from dlcore.core.faults import guarded_assign
from dlcore.core.job import job
from dlcore.core.spec import FLOAT32, INT32, UINT32, ceil_div
from dlcore.core.tensor import Tensor, apply, stored, tensor
from dlcore.data.augment import Pipeline, Preprocessing
from dlcore.data.batches import Batches, plan_batches, share_of, unmarked
from dlcore.data.dataset import Pixels
from dlcore.losses import cross_entropy
from dlcore.nn.module import intercepted
from dlcore.ops.pointwise import where, zeros
from dlcore.ops.random import fold, generator
from dlcore.ops.shape import Take
from dlcore.optim import clip_grad_norm
from dlcore.trainer.finetuning import head_parameters
from dlcore.trainer.recipes import make_optimizer
from dlcore.trainer.settings import Settings


class Stepper:
    def __init__(
        self,
        model: nn.Module,
        pixels: Pixels,
        labels: np.ndarray,
        wanted: Preprocessing,
        settings: Settings,
    ) -> None:
        self.model, self.settings = model, settings
        self.batch_size = min(settings.batch_size, len(pixels))  # of all ranks together
        self.batches = Batches(pixels, ceil_div(self.batch_size, job.size))
        self.pipeline = Pipeline(pixels, wanted, settings)
        self.labels = stored(labels, INT32)
        trained = head_parameters(model, wanted) if settings.freeze else model.parameters()
        self.optimizer = make_optimizer(trained, settings)
        if settings.head_lr_factor != 1:
            head = head_parameters(model, wanted)
            self.optimizer.lr_factors = dict.fromkeys(head, settings.head_lr_factor)
        # Every image weighs the same, so the short last batch takes a shorter step.
        self.weight = 1 / min(settings.batch_size * settings.accumulate, len(pixels))
        self.epoch_key = stored(0, UINT32)
        # These stop changing at a fault, and so tell where it was.
        self.loss_sum = stored(0, FLOAT32)
        self.good_batches = stored(0, INT32)
        self.good_draws = stored(0, UINT32)
        accumulating = self.optimizer.parameters if settings.accumulate > 1 else []
        self.sums = [stored(np.zeros(p.shape, p.dtype), p.dtype) for p in accumulating]
        self._whole_step = compile(lambda *batch: self._update(self._gradients(*batch)))
        self._add_batch, self._apply_sums = compile(self._add), compile(self._apply)

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint needs besides the model. Between updates the sums are zero."""
        parts = {"optimizer": self.optimizer.state(), "random": generator.state()}
        named = {f"{part}.{name}": t for part, state in parts.items() for name, t in state.items()}
        return {**named, "loss_sum": self.loss_sum}

    def begin(self, epoch: int, batches_done: int) -> np.ndarray:
        """Prepare for an epoch or the rest of one, and return its plan."""
        rng = np.random.default_rng([self.settings.seed, epoch])
        self.epoch_key.assign(rng.integers(2**32, dtype=np.uint32))
        self.good_batches.assign(batches_done)
        self.good_draws.assign(generator.draws)
        if batches_done == 0:
            self.loss_sum.assign(0.0)
        return plan_batches(rng.permutation(len(self.labels)), self.batch_size)

    def step(self, rows: np.ndarray, samples: np.ndarray, lr: float | None) -> None:
        """Take in a batch and, given a rate, update the weights."""
        if lr is not None:
            self.optimizer.lr = lr
        if not self.sums:
            self._whole_step(rows, samples)
            return
        self._add_batch(rows, samples)
        if lr is not None:
            self._apply_sums()

    def close(self) -> None:
        """Free its memory now: its compiled steps refer back to it, and gc may come late."""
        vars(self).clear()

    def images(self, rows: Tensor, samples: Tensor) -> Tensor:
        keys = fold(self.epoch_key, unmarked(samples))
        return self.pipeline.augmented(self.batches.table, unmarked(rows), keys)

    def _gradients(self, rows: Tensor, samples: Tensor) -> list[Tensor]:
        images, labels = self.images(rows, samples), apply(Take(), self.labels, unmarked(samples))
        smoothing = self.settings.label_smoothing
        versions = {t: executor().version(t) for t in self.model.state().values()}
        with context.training():
            with context.using(training=not self.settings.freeze):
                logits = self.model(images)
            losses = cross_entropy(logits, labels, label_smoothing=smoothing, reduction="none")
            total = where(samples >= 0, losses, 0).sum()
            grads = grad(total * self.weight, self.optimizer.parameters, local=True)
        if job.size > 1:
            changed = [t for t, version in versions.items() if executor().version(t) != version]
            grads, total = self._exchange(grads, total, changed)
        guarded_assign(self.loss_sum, self.loss_sum + total)
        guarded_assign(self.good_batches, self.good_batches + 1)
        guarded_assign(self.good_draws, generator.draws)
        return grads

    def _exchange(
        self, grads: list[Tensor], loss: Tensor, buffers: list[Tensor]
    ) -> tuple[list[Tensor], Tensor]:
        """Sums over the ranks, in one all-reduce. Buffers, such as batch norm's, take the mean."""
        buffers = [buffer for buffer in buffers if buffer.dtype.kind == "f"]
        due = [] if self.sums else grads  # accumulated ones travel once, in `_apply`
        loss, *sums = ranks.sum([loss, *buffers, *due])
        for buffer, total in zip(buffers, sums):
            buffer.assign(total / job.size)
        return sums[len(buffers) :] or grads, loss

    def _update(self, grads: list[Tensor]) -> None:
        if self.settings.clip_norm:
            grads = clip_grad_norm(grads, self.settings.clip_norm)
        with context.training():
            self.optimizer.update(grads)

    def _add(self, rows: Tensor, samples: Tensor) -> None:
        for total, part in zip(self.sums, self._gradients(rows, samples)):
            total.assign(total + part)

    def _apply(self) -> None:
        self._update(ranks.sum(self.sums))
        for total in self.sums:
            total.assign(zeros(total.shape, total.dtype))

    def explain_divergence(self, plan: np.ndarray) -> str:
        """Run the batch that failed again, eagerly, and say where its numbers first went wrong."""
        failed = min(int(self.good_batches), len(plan) - 1)
        culprit = "the last layer's outputs grew so large that the loss overflowed"
        for rank in range(job.size):
            generator.draws.assign(self.good_draws)
            rows, samples = next(self.batches.over(share_of(plan[failed : failed + 1], rank)))
            with context.using(training=True):
                layer = first_non_finite(self.model, self.images(tensor(rows), tensor(samples)))
            if layer:
                culprit = f"{layer} was the first to give NaN or infinity"
                break
        return f"at batch {failed + 1} of {len(plan)}, {culprit}"


def first_non_finite(model: nn.Module, images: Tensor) -> str | None:
    """Words for the first layer whose output is NaN or infinite. The model is left unchanged."""
    layers = model.named_modules()
    found: list[str] = []

    def check(layer: nn.Module, inputs: Any, result: Any) -> Any:
        if isinstance(result, Tensor) and not found and not np.isfinite(result.numpy()).all():
            name = next(name for name, other in layers.items() if other is layer)
            kind = type(layer).__name__
            found.append(f"layer {name} ({kind})" if name else "the model's forward")
        return result

    buffers = {t: t.numpy() for t in model.state().values() if isinstance(t, nn.Buffer)}
    with intercepted(layers.values(), check):
        model(images)
    for buffer, values in buffers.items():
        buffer.assign(values)
    return found[0] if found else None

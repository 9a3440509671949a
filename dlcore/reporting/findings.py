"""What is wrong with a run, in plain words. Each rule gives its evidence and what to try."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from dlcore.reporting.examination import Examination
from dlcore.reporting.runs import Run

HEALTHY = (0.001, 0.01)  # an update's size, relative to the weights
DEAD_SHARE = 0.5  # of a layer's units. LeNet-5 can lose 45% of one, and be no worse.
FEW_IMAGES = 20  # too few to judge a class or a gap by
LISTED = 10


class Finding(NamedTuple):
    title: str
    text: str
    details: Sequence[str] = ()


def findings(run: Run, seen: Examination | None) -> list[Finding]:
    found = [*_rate(run, seen), *_overfitting(run, seen), *_unfinished(run)]
    if seen:
        found = [*_other_data(run, seen), *_twins(seen), *found, *_dead(seen), *_weak(seen)]
    return found


def _is_guessing(seen: Examination | None) -> bool:
    """Whether it does hardly better than always naming the commonest class."""
    if seen is None:
        return False
    commonest = np.bincount(seen.truth).max() / len(seen.truth)
    return max(seen.top1, seen.train_top1) < commonest + 0.1 * (1 - commonest)


def _dead_layers(seen: Examination | None) -> dict[str, tuple[int, int]]:
    if seen is None or seen.sampled < 2 * FEW_IMAGES:  # a live unit may miss a few images
        return {}
    return {name: (dead, n) for name, (dead, n) in seen.dead.items() if dead >= DEAD_SHARE * n}


def _rate(run: Run, seen: Examination | None) -> Iterator[Finding]:
    """Short runs do well with large updates, so those count only together with some harm."""
    losses, lr = run.history["train_loss"], run.settings.lr
    by_epoch = [statistics.median(x.values()) for x in run.history["update_ratios"] if x]
    ratio = max(by_epoch, default=HEALTHY[0])  # none is measured on weights that are all zero
    size = f"An update moved the median layer by up to {100 * ratio:.2g}% of its weights"
    advice = "Try lr={:g}, or the learning-rate finder."
    low, high = max(zip(accumulate(losses, min), losses), key=lambda pair: pair[1] - pair[0])
    rise = (high - low) / max(losses[0], 0.5)  # small losses jump about, and that means nothing
    harms = {
        f"The training loss rose from {low:.3g} to {high:.3g}": rise > 0.25,
        "The model does hardly better than guessing": _is_guessing(seen),
        "ReLUs have died": bool(_dead_layers(seen)),
    }
    # Once its ReLUs are dead a net has no gradients, and so its updates are small again.
    is_killed = _is_guessing(seen) and _dead_layers(seen)
    is_slow = len(losses) > 1 and losses[-1] > max(0.5 * losses[0], 0.1)
    if (any(harms.values()) and ratio > HEALTHY[1]) or is_killed or rise > 1:
        signs = [size] * (ratio > HEALTHY[1]) + [harm for harm in harms if harms[harm]]
        text = ". ".join([*signs, advice.format(lr / 10)])
        yield Finding("The learning rate is too high", text)
    elif ratio < HEALTHY[0] / 5 and is_slow and not (seen and seen.train_top1 > 0.9):
        text = f"{size}, and the loss fell only from {losses[0]:.3g} to {losses[-1]:.3g}."
        yield Finding("The learning rate is too low", f"{text} {advice.format(lr * 10)}")
    elif _is_guessing(seen):
        text = "It does hardly better than guessing. Check the labels, and train for longer."
        yield Finding("The model has not learned", text)


def _overfitting(run: Run, seen: Examination | None) -> Iterator[Finding]:
    kept, signs = run.kept, []
    if kept["val_loss"] is None or _is_guessing(seen):
        return
    best = min(run.history[: kept["epoch"]], key=lambda line: line["val_loss"])
    if kept["val_loss"] > 1.1 * best["val_loss"] + 0.02 and kept["train_loss"] < best["train_loss"]:
        signs.append(
            f"After epoch {best['epoch']} the validation loss rose from {best['val_loss']:.3g} to "
            f"{kept['val_loss']:.3g}, while the training loss fell."
        )
    if seen and len(seen.truth) >= FEW_IMAGES and seen.train_top1 > seen.top1 + 0.1:
        signs.append(
            f"It gets {seen.train_top1:.0%} of training images right, but only {seen.top1:.0%} "
            "of new ones."
        )
    if signs:
        advice = "Try more images, more augmentation or weight_decay, or early_stopping."
        yield Finding("The model is overfitting", " ".join([*signs, advice]))


def _unfinished(run: Run) -> Iterator[Finding]:
    done, patience = len(run.history), run.settings.early_stopping
    if done < run.settings.epochs and not (patience and done - run.kept["epoch"] >= patience):
        text = f"It has done {done} of {run.settings.epochs} epochs: it is still going, was stopped"
        yield Finding("The run is not finished", f"{text}, or diverged.")


def _other_data(run: Run, seen: Examination) -> Iterator[Finding]:
    recorded = run.kept["val_top1"]
    if recorded is not None and abs(seen.top1 - recorded) > 0.002 + 1 / len(seen.truth):
        text = f"The run recorded {recorded:.1%}, but the model scores {seen.top1:.1%} here."
        yield Finding("This is not the run's data or model", f"{text} One of them has changed.")


def _twins(seen: Examination) -> Iterator[Finding]:
    if seen.twins:
        yield Finding(
            "The same images are in training and validation",
            f"{len(seen.twins):,} of {len(seen.truth):,} validation images are also trained on, "
            "which makes the accuracy look better than it is. Remove the copies.",
            [f"{ours} is {theirs}" for ours, theirs in seen.twins[:LISTED]],
        )


def _dead(seen: Examination) -> Iterator[Finding]:
    if layers := _dead_layers(seen):
        yield Finding(
            "Many ReLUs are dead",
            f"They gave 0 for all of {seen.sampled} training images, so they no longer learn. A "
            "lower rate, or batch norm before them, keeps them alive.",
            [f"{name}: {dead:,} of {units:,} units" for name, (dead, units) in layers.items()],
        )


def _weak(seen: Examination) -> Iterator[Finding]:
    weak = [
        f"{seen.classes[number]}: {right:,} of {count:,} right"
        for number, right, count in seen.by_class()
        if count >= FEW_IMAGES and right / count < seen.top1 / 2
    ]
    if weak and not _is_guessing(seen):
        text = "They get under half of the overall accuracy. Check their labels, or add images."
        yield Finding("Some classes are mostly missed", text, weak[:LISTED])

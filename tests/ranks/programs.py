"""What ranks run: `python -m tests.ranks.programs FOLDER NAME...`. Most also run in one process."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn, ranks
from dlcore.core import context
from dlcore.data import decoded
from tests.ranks.helpers import flat
from tests.trainer.helpers import after_batches, bars, fit, small_model, task

LAST = ranks.rank() == ranks.size() - 1
LONG = {"epochs": 4, "early_stopping": 9, "checkpoint_minutes": 0}


def _trained(**options):
    history = fit(**options)
    columns = {name: history[name] for name in ("train_loss", "val_loss", "val_top1")}
    return {"weights": flat(history.model), **columns}


def _error(action):
    with pytest.raises(dl.Error) as caught:
        action()
    return str(caught.value)


def _disturbed(action, **options):
    """A run whose last rank does something in the third epoch."""
    with pytest.MonkeyPatch.context() as patch:
        after_batches(patch, 10, action if LAST else lambda: None)
        return fit(**LONG | options)


# In fit


def augmented(folder):
    return _trained(batch_size=17, shift=0.1, flip=True)


def accumulated(folder):
    return _trained(batch_size=7, accumulate=3, clip_norm=0.5)


def fewer_images_than_ranks(folder):
    return _trained(data=(bars(5), bars(2)), batch_size=2)


def swept(folder):
    return {"losses": dl.find_lr(small_model(), task(), steps=10, batch_size=16).losses[:5]}


def evaluated(folder):
    return dl.evaluate(small_model(), dl.data.load(task(100)).train, batch_size=7)


def resumed(folder):
    return _trained(out=folder / "begun", resume=True, **LONG)


def batch_norm(folder):
    """One step from each rank's own weights, with running statistics that keep only that step's."""
    dl.seed(ranks.rank())
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(80, momentum=1), nn.Linear(80, 3))
    refusal = _error(lambda: fit(model, batch_size=3))
    fit(model, task(18), batch_size=18, epochs=1)
    return {"weights": flat(model), "mean": model[1].running_mean.tolist(), "refusal": refusal}


def called_off(folder):
    return len(fit(epochs=5, callbacks=lambda history: LAST and len(history) == 2))


def interrupted(folder):
    with pytest.raises(KeyboardInterrupt) as caught:
        _disturbed(lambda: signal.raise_signal(signal.SIGINT), out=folder / "interrupted")
    return [len(caught.value.history), str(caught.value.history.folder)]


def diverged(folder):
    model = small_model()
    spoil = lambda: model[1].bias.assign(np.full(12, np.inf))  # noqa: E731
    message = _error(lambda: _disturbed(spoil, model=model, checkpoint_minutes=9))
    return [message, model[4].weight.tolist()]


def mismatched(folder):
    return [
        _error(lambda: fit(lr=0.1 + LAST)),
        _error(lambda: fit(data=(bars(56, seed=int(LAST)), bars(21)))),
        _error(lambda: dl.optim.SGD([dl.zeros(1 + LAST)])),
        _error(lambda: fit(callbacks=lambda history: LAST and evaluated(folder))),
    ]


def photos(folder):
    calls, fit_bytes = [], decoded.fit_bytes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoded, "fit_bytes", lambda *x: calls.append(x) or fit_bytes(*x))
        dl.fit("mlp", folder / "photos", epochs=1, verbose=False)
    return len(calls)


def cores(folder):
    return dl.get_threads()


# In one's own steps


def _own_steps(wrap):
    """Ranks start from different weights, and their shares are uneven."""
    model = small_model(seed=ranks.rank(), dropout=0)
    opt = dl.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    @wrap
    def step(images, labels):
        with dl.training():
            loss = ranks.mean(dl.losses.cross_entropy(model(images), labels), weight=len(labels))
            opt.update(dl.optim.clip_grad_norm(dl.grad(loss, opt.parameters), 1.0))
        return loss

    batches = [bars(11, seed) for seed in range(3)]
    losses = [step(ranks.share(x / np.float32(255)), ranks.share(y)).item() for x, y in batches]
    return {"weights": flat(model), "losses": losses}


def eager_steps(folder):
    return _own_steps(lambda step: step)


def compiled_steps(folder):
    return _own_steps(dl.compile)


def bad_label(folder):
    model = small_model()
    opt, before = dl.optim.SGD(model.parameters(), lr=0.1), flat(model)
    images, labels = bars(4)

    @dl.compile
    def step(images, labels):
        with dl.training():
            loss = dl.losses.cross_entropy(model(images), labels + 3 * LAST)  # on the device
            opt.update(dl.grad(loss, opt.parameters))
        return loss

    return [_error(step(images / np.float32(255), labels).item), flat(model) == before]


def local_gradients(folder):
    weight, x = dl.tensor(1.0), dl.tensor(float(ranks.rank()))
    ranks.broadcast([weight])
    with dl.training():
        loss = weight * x * x
        found = [*dl.grad(loss, [weight, x]), dl.grad(loss, weight, local=True)]
    return [grad.item() for grad in (*found, ranks.sum(dl.tensor(ranks.rank())))]


def in_buckets(folder):
    """The layers' weights are each a bucket. Only rank 0 asks for the launches."""
    dl.seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
    opt = dl.optim.SGD(model.parameters(), lr=0.1)

    @dl.compile
    def step(x):
        with dl.training():
            opt.update(dl.grad(dl.losses.mse(model(x), x), opt.parameters))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dlcore.ops.exchange.BUCKET_BYTES", 1024)
        for x in np.random.default_rng(0).standard_normal((3, 8, 16), np.float32):
            step(ranks.share(x))
    return [{"weights": flat(model)}, step.explain() if ranks.rank() == 0 else None]


def on_cpu(folder):
    dl.set_device("cpu")
    return in_buckets(folder)


def on_gpus(folder):
    from tests.cuda.emulator import emulated_backend
    from tests.ranks import fake_nccl

    context.device.chosen = emulated_backend()
    fake_nccl.install(card="one for all")
    refusal = _error(lambda: context.backend().link)
    fake_nccl.install(card=ranks.rank())
    return [*in_buckets(folder), refusal]


# Failing


def killed(folder):
    _disturbed(lambda: os.kill(os.getpid(), signal.SIGKILL), out=folder / "run")


def raising(folder):
    _disturbed(lambda: 1 / 0)


def leaving(folder):
    _disturbed(lambda: sys.exit(0))


if __name__ == "__main__":
    dl.set_device("numpy")  # which compiles nothing
    place, *names = sys.argv[1:]
    found = {name: globals()[name](Path(place)) for name in names}
    Path(place, f"{ranks.rank()}.json").write_text(json.dumps(found))

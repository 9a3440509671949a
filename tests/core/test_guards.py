"""A change to anything that a compiled function reads takes effect, or raises."""

import itertools
import os
import random
import sys
import sysconfig
import time
import types

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from tests.core.helpers import X, warmed
from tests.ops.check import assert_close

pytestmark = pytest.mark.usefixtures("host_device")


def script(source):
    """The globals of a script or a notebook that ran `source`."""
    space = {"dl": dl, "nn": nn, "np": np, "__name__": "notebook"}
    exec(source, space)
    return space


# Each defines f(x), and then changes what it computes.
CHANGES = {
    "global": ("k = 2\ndef f(x): return x * k", "k = 3"),
    "sign of zero": ("k = 0.0\ndef f(x): return (x + 1) / k", "k = -0.0"),
    "global tensor": ("k = dl.ones(3)\ndef f(x): return x * k", "k = dl.zeros(3)"),
    "assigned tensor": ("k = dl.ones(3)\ndef f(x): return x * k", "k.assign(np.zeros(3))"),
    "hidden builtin": ("def f(x): return abs(x)", "def abs(x): return -x"),
    "helper redefined": ("def g(x): return x\ndef f(x): return g(x)", "def g(x): return -x"),
    "helper reloaded": (
        "def g(x): return x\ndef f(x): return g(x)",
        "g.__code__ = (lambda x: -x).__code__",
    ),
    "item in a helper": (
        "c = {'k': 2}\ndef g(): return c['k']\ndef f(x): return x * g()",
        "c['k'] = 3",
    ),
    "new item": ("c = {}\ndef f(x): return x * c.get('k', 2)", "c['k'] = 3"),
    "comprehension": ("k = 2\ndef f(x): return sum([x * k for _ in range(2)])", "k = 3"),
    "mutable default": ("c = [2]\ndef f(x, c=c): return x * c[0]", "c[0] = 3"),
    "array in place": ("a = np.ones(3)\ndef f(x): return x * (a + 1)", "a[1] = 5"),
    "large array": ("a = np.ones((9999, 3))\ndef f(x): return x * a[7]", "a[7] = 5"),
    "class attribute": ("class C: k = 2\ndef f(x): return x * C.k", "C.k = 3"),
    "hidden class attribute": ("class C: k = 2\nc = C()\ndef f(x): return x * c.k", "c.k = 3"),
    "slot": ("class C: __slots__ = ['k']\nc = C(); c.k = 2\ndef f(x): return x * c.k", "c.k = 3"),
    "getattr": ("class C: pass\nc = C(); c.k = 2\ndef f(x): return x * getattr(c, 'k')", "c.k = 3"),
    "property": (
        "k = 2\nclass C: p = property(lambda _: k)\nc = C()\ndef f(x): return x * c.p",
        "k = 3",
    ),
    "static method": (
        "k = 2\nclass C: g = staticmethod(lambda: k)\ndef f(x): return x * C.g()",
        "k = 3",
    ),
    "dict with attributes": (
        "class C(dict): pass\nc = C(); c.k = 2\ndef f(x): return x * c.k",
        "c.k = 3",
    ),
    "flags": ("import argparse\nc = argparse.Namespace(k=2)\ndef f(x): return x * c.k", "c.k = 3"),
    "flags unpacked": (
        "import argparse\nc = argparse.Namespace(lo=0, hi=2)\n"
        "def f(x): return dl.clip(x, *vars(c).values())",
        "c.hi = 3",
    ),
    "record unpacked": (
        "from dataclasses import *\n@dataclass(slots=True)\nclass C: k: int\nc = C(2)\n"
        "def f(x): return x * astuple(c)[0]",
        "c.k = 3",
    ),
    "special method": (
        "k = 2\nclass C: __float__ = lambda _: k / 2\nc = C()\ndef f(x): return x * float(c)",
        "k = 3",
    ),
    "function's attribute": ("def f(x): return x * f.k\nf.k = 2", "f.k = 3"),
    "chained settings": (
        "from collections import *\nc = ChainMap(UserDict(k=2))\ndef f(x): return x * c['k']",
        "c['k'] = 3",
    ),
    "read-only settings": (
        "import types\nd = {'k': 2}\nc = types.MappingProxyType(d)\ndef f(x): return x * c['k']",
        "d['k'] = 3",
    ),
    "inner compiled": ("k = 2\ng = dl.compile(lambda x: x * k)\ndef f(x): return g(x)", "k = 3"),
    "layer replaced": ("f = nn.Sequential(nn.ReLU())", "f[0] = nn.Tanh()"),
    "layer appended": ("f = nn.Sequential(nn.ReLU())", "f.append(nn.Tanh())"),
    "layer setting": ("f = nn.Sequential(nn.LocalResponseNorm(3))", "f[0].alpha = 1"),
    "weight replaced": ("f = nn.Linear(3, 4)", "f.weight = dl.ones((3, 4))"),
    "weight assigned": ("f = nn.Linear(3, 4)", "f.weight.assign(np.ones((3, 4)))"),
    "model rebuilt": ("m = nn.Linear(3, 4)\ndef f(x): return m(x)", "m = nn.Linear(3, 4)"),
    "forward's global": (
        "k = 2\nclass M(nn.Module):\n def forward(self, x): return x * k\nf = M()",
        "k = 3",
    ),
    "forward patched": (
        "class M(nn.Module):\n def forward(self, x): return x\nf = M()",
        "M.forward = lambda _, x: -x",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_on_the_next_call(name):
    source, change = CHANGES[name]
    space = script(source)
    compiled = warmed(space["f"], X)
    before = compiled(X).numpy()
    exec(change, space)
    expected = space["f"](dl.tensor(X)).numpy()
    assert not np.array_equal(before, expected)
    assert_close(compiled(X), expected)


def test_a_closure_is_watched():
    scale = 2
    compiled = warmed(lambda x: x * scale, X)
    scale = 3
    assert_close(compiled(X), X * 3)


def test_an_installed_package_is_watched_like_a_script(monkeypatch):
    module = types.ModuleType("installed")
    module.__file__ = f"{sysconfig.get_path('purelib')}/installed.py"
    monkeypatch.setitem(sys.modules, "installed", module)
    exec("k = 2\ndef f(x): return x * k", vars(module))
    compiled = warmed(module.f, X)
    module.k = 3
    assert_close(compiled(X), X * 3)


def test_bookkeeping_beside_the_step_compiles_nothing():
    space = script("""
losses, mean = [], 0
class Trainer:
    def __init__(self):
        self.losses, self.steps, self.model = [], 0, nn.Linear(3, 2)
    @dl.compile
    def loss(self, x):
        return dl.losses.mse(self.model(x), x[:, :2]).mean()
trainer = Trainer()
for mean in range(9):
    losses.append(trainer.loss(np.ones((2, 3), "float32")))
    trainer.losses.append(mean)
    trainer.steps += 1
""")
    assert space["Trainer"].loss._compiles == 1


@pytest.mark.parametrize(
    "source",
    [
        "def f(x): return x * (np.random.rand() < 2)",
        "rng = np.random.default_rng(0)\ndef f(x): return x + rng.normal(size=3)",
        "import random\ndef f(x): return x * random.choice([1, 1])",
        "from random import random\ndef f(x): return x * (random() < 2)",
        "from numpy.random import rand\ndef f(x): return x * (rand() < 2)",
    ],
)
def test_the_hosts_random_numbers_are_refused(source):
    with pytest.raises(dl.TraceError, match=r"dl\.rand"):
        dl.compile(script(source)["f"])(X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (time.perf_counter() % 1),  # float32 is too coarse for the whole uptime
        lambda x: x * random.SystemRandom().random(),
        lambda x: nn.Linear(3, 2)(x),
        lambda x, steps=itertools.count(): x + (X + next(steps)),  # noqa: B008
        script("n = 0\ndef f(x):\n global n\n n += 1\n return x * n")["f"],
    ],
)
def test_a_value_that_changes_with_each_trace_raises_and_keeps_raising(function):
    compiled = dl.compile(function)
    compiled(X)
    for _ in range(2):
        with pytest.raises(dl.TraceError):
            compiled(X)


def test_an_unwatched_change_is_caught_by_the_next_trace(monkeypatch):
    monkeypatch.setenv("SCALE", "2")
    compiled = warmed(lambda x: x * int(os.environ["SCALE"]), X)
    monkeypatch.setenv("SCALE", "3")
    with pytest.raises(dl.TraceError, match="traced again"):
        for _ in range(4):
            compiled(X)


def test_a_setting_changed_by_another_trace_is_not_stale():
    settings = {"k": 2}

    def function(x, change):
        if change:
            settings["k"] = 3
        return x * settings["k"]

    compiled = warmed(function, X, False)
    compiled(X, True)
    with pytest.raises(dl.TraceError, match="traced again"):
        compiled(X, False)

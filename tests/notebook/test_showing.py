"""Models, data and tensors, as a notebook shows and uses them."""

import base64
import gc
import io
import re
import sys
import weakref
from html import escape

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import dlcore as dl
from dlcore import nn
from dlcore.compiler.program import Program
from tests.trainer.helpers import fit, photo_folder, small_model, start, task


def pictures(page):
    found = re.findall(r'src="data:image/png;base64,([^"]+)"', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(text)))) for text in found]


def test_a_summary_counts_as_by_hand(capsys):
    model = nn.Sequential(
        nn.Conv2d(4, 6, 3, groups=2), dl.relu, nn.ConvTranspose2d(6, 2, 2, 2), nn.Flatten()
    )
    model.append(nn.Linear(72, 5))
    summary = model.summary((5, 5, 4))
    assert [(row.name, row.output, row.parameters, row.flops) for row in summary.rows] == [
        ("0", (1, 3, 3, 6), 3 * 3 * 2 * 6 + 6, 2 * (3 * 3 * 6) * (3 * 3 * 2)),
        ("2", (1, 6, 6, 2), 2 * 2 * 2 * 6 + 2, 2 * (3 * 3 * 6) * (2 * 2 * 2)),
        ("3", (1, 72), 0, 0),
        ("4", (1, 5), 72 * 5 + 5, 2 * 72 * 5),
    ]
    assert re.search(r"4  Linear +\(1, 5\) +365 +720\ntotal +529 +3,528", capsys.readouterr().out)
    assert model.summary((7, 5, 5, 4)).flops == 7 * summary.flops


def test_a_summary_counts_shared_unused_and_own_weights_once():
    class Twice(nn.Module):
        def __init__(self):
            self.layer, self.unused, self.mix = nn.Linear(3, 3), nn.Linear(1, 1), [dl.ones((3, 2))]

        def forward(self, x):
            return self.layer(self.layer(x)) @ self.mix[0]

    rows = [(row.name, row.parameters, row.flops) for row in Twice().summary(3).rows]
    assert rows == [("layer", 12, 18), ("layer", 0, 18), ("", 6, 12), ("unused", 2, 0)]


def test_a_summary_takes_integers_and_leaves_the_model_as_it_is():
    model = nn.Sequential(nn.Embedding(9, 4), nn.LSTM(4, 5, batch_first=True), nn.FinalState())
    assert model.summary(7, int).rows[-1].output == (1, 5)
    with pytest.raises(dl.InputError):
        model.summary((7, 2), int)
    assert not any("forward" in vars(layer) for layer in model.named_modules().values())


def test_a_model_shows_shapes_once_it_knows_its_input():
    assert "(1, 24, 24, 20)" in dl.models.create("lenet-caffe")._repr_html_()
    assert "(1, 192)" in dl.models.create("mlp", channels=3, image_size=8)._repr_html_()
    model = small_model()
    assert "model.summary(" in model._repr_html_() and "1,011" in model._repr_html_()
    fit(model, epochs=1)
    assert "(1, 80)" in model._repr_html_()
    model[1] = nn.Linear(7, 12)
    assert "model.summary(" in model._repr_html_()


def test_a_data_set_shows_each_image_with_its_class(tmp_path):
    names = "<b>blue", "red & co"
    page = dl.data.load(photo_folder(tmp_path, names, count=15))._repr_html_()
    assert re.findall("<figcaption><div>(.*?)</div>", page) == [
        escape(name) for name in names for _ in range(12)
    ]
    assert [image.mean((0, 1)).argmax() for image in pictures(page)] == [2] * 12 + [0] * 12


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_floats_of_any_range_and_channels_are_shown(channels):
    images = np.linspace(-9, 9, 16).reshape(1, 4, 4, 1) * np.ones((6, 1, 1, channels))
    shown = pictures(dl.data.load((images, [0, 1] * 3)).train._repr_html_())
    assert len(shown) == 4 and (shown[0].min(), shown[0].max()) == (0, 255)


def test_a_split_gives_its_arrays(tmp_path):
    (images, labels), _ = pairs = task()
    split = dl.data.load(pairs).train
    assert all(map(np.array_equal, split.arrays(), (images, labels)))
    assert not np.shares_memory(split.arrays()[0], images)
    files = dl.data.load(photo_folder(tmp_path)).val
    assert files.arrays(16)[0].shape == (2, 16, 16, 3)
    for wrong in (files.arrays, lambda: split.arrays(16)):
        with pytest.raises(dl.InputError, match="size"):
            wrong()


def test_a_split_can_be_indexed_and_trained_on(tmp_path):
    (images, labels), _ = pairs = task()
    split = dl.data.load(pairs).train
    assert np.array_equal(split[-1][0], images[-1]) and [y for _, y in split] == labels.tolist()
    assert split[2:5].labels.tolist() == labels[2:5].tolist()
    again = dl.data.load(split)
    assert (len(again.train), len(again.val), len(split)) == (50, 6, 56)
    image, label = dl.data.load(photo_folder(tmp_path)).val[1]
    assert image.shape[1:] == (41, 3) and image.mean((0, 1)).argmax() == 0 and label == 1


def test_habits_from_other_frameworks_work_or_get_advice():
    model, x = small_model(), dl.tensor([[[1.26], [2.0]]])
    assert model.summary((None, 8, 10, 1)).shape == (1, 8, 10, 1)
    assert x.squeeze().shape == x.flatten().shape == (2,) and round(x.min(), 1) == 1.3
    for item, name in [(model, "eval"), (model, "fit"), (x, "backward")]:
        with pytest.raises(AttributeError, match=rf"no `{name}`: .*dl\."):
            getattr(item, name)
    model.to = nn.Linear(1, 1)  # the names stay free for users' own
    assert "to.weight" in model.state()
    with pytest.raises(KeyError, match="val_top1"):
        fit()["val_accuracy"]


def test_a_tensor_prints_what_its_values_do_not_show():
    assert repr(dl.tensor([1, 2], "uint8")) == "tensor([1, 2], dtype=uint8)"
    assert repr(dl.tensor(np.zeros((40, 50), "float32"))).endswith("]], shape=(40, 50))")


def test_numpys_functions_read_tensors():
    array = np.arange(6, dtype="float32").reshape(2, 3)
    x = dl.tensor(array)
    for function in (np.mean, np.exp, np.argmax, np.add.reduce, lambda x: np.vstack([x, x])):
        found = function(x)
        assert not isinstance(found, dl.Tensor) and np.array_equal(found, function(array))
    assert isinstance(array - x, dl.Tensor) and (array + 1 > x).numpy().all()
    with pytest.raises(ValueError, match="read-only"):
        np.exp(array, out=x)
    with dl.training(), pytest.raises(dl.UsageError, match="no gradient flows through NumPy's exp"):
        np.exp(x)


def test_matplotlib_draws_tensors():
    array = np.arange(6, dtype="float32").reshape(2, 3)
    x, ax = dl.tensor(array), Figure().subplots()
    assert np.array_equal(ax.imshow(x).get_array(), array)
    assert np.array_equal(ax.plot(x[0], x[1])[0].get_xydata(), array.T)
    assert np.array_equal(ax.scatter(x[0], x[1], c=x[0]).get_offsets(), array.T)
    assert ax.hist(x.reshape(-1), 2)[0].tolist() == [3, 3]
    assert [bar.get_height() for bar in ax.bar(range(3), x[1])] == [3, 4, 5]
    assert ax.plot([x.sum(), x.max()])[0].get_xydata()[:, 1].tolist() == [15, 5]


def test_a_tensor_comes_in_by_dlpack_alone():
    class Foreign:
        array = np.arange(3, dtype="float32")
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert dl.tensor(Foreign()).tolist() == [0, 1, 2]


@pytest.mark.peer
def test_tensors_pass_to_and_from_pytorch():
    torch = pytest.importorskip("torch")
    assert dl.tensor(2 * torch.from_dlpack(dl.tensor([1.0, 2.0]))).tolist() == [2, 4]


@pytest.fixture
def no_gc():
    """It may not run for many cells, since it counts objects and not their bytes."""
    gc.disable()
    yield
    gc.enable()


def test_a_run_leaves_nothing_for_the_garbage_collector(monkeypatch, no_gc):
    programs, build = weakref.WeakSet(), Program.__init__

    def noting(program, *arguments):
        programs.add(program)
        build(program, *arguments)

    monkeypatch.setattr(Program, "__init__", noting)
    model = fit().model
    dl.evaluate(model, task())
    dl.predict(model, task()[1][0])
    assert not programs
    weight = weakref.ref(model[1].weight)
    del model
    assert weight() is None


def test_an_eager_cell_frees_the_optimizer_of_its_last_run(monkeypatch, no_gc):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    alive = weakref.WeakSet()
    for _ in range(3):
        alive.add(optimizer := dl.optim.SGD([dl.ones(1 << 20)]))
        with dl.training():
            optimizer.update(optimizer.parameters)
    assert len(alive) == 1


def test_importing_loads_no_slow_library():
    slow = {"matplotlib", "jinja2", "PIL", "llvmlite", "cupy", "tqdm", "tyro", "pooch", "IPython"}
    loaded, _ = start("import sys, dlcore; print(*sys.modules)").communicate()
    assert "dlcore" in loaded.split() and not slow & set(loaded.split())

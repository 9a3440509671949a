"""Export every built-in model at full size, and race its file against PyTorch's export.

    python benchmarks/shipping.py [MODEL ...]

Both files run in onnxruntime on one image. Ours starts from uint8 NHWC pixels, and PyTorch's from
normalised NCHW floats. PyTorch's export time includes loading its file, as ours includes its check.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch  # noqa: F401 (so that no export's time includes the import)
from nets import NETS
from peers import MAKERS, Work
from step import race

import dlcore as dl


def served(path: Path, images: np.ndarray) -> Work:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = dl.get_threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {"images": images})[0]


def measure(name: str, path: Path) -> None:
    model, start = dl.models.create(name), time.perf_counter()
    (shape, _), difference = dl.export(model, path)
    print(f"{name:<13} differs by {difference:.1e}, export {time.perf_counter() - start:.2f} s")
    if name in NETS:  # those that have a twin in PyTorch
        images = np.random.default_rng(0).integers(0, 256, (1, *shape), np.uint8)
        start = time.perf_counter()
        theirs = MAKERS["infer"]["onnxruntime"](model, images / np.float32(255), None)
        seconds, ours = time.perf_counter() - start, served(path, images)
        np.testing.assert_allclose(ours(), theirs(), 0, 1e-4 * abs(theirs()).max())
        print(
            f"{'':<13} torch's export {seconds:.2f} s; {race({'dlcore': ours, 'torch': theirs}, 5)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", help=f"of {', '.join(dl.models.CATALOGUE)}")
    names = parser.parse_args().models or dl.models.CATALOGUE
    dl.set_device("cpu")
    dl.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            measure(name, Path(folder, "model.onnx"))


if __name__ == "__main__":
    main()

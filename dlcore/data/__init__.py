"""Data sets: `load` reads them in whatever form they come."""

from dlcore.data.dataset import Dataset, Split
from dlcore.data.images import fit_image, read_image
from dlcore.data.sources import load, load_inputs

__all__ = ["Dataset", "Split", "fit_image", "load", "load_inputs", "read_image"]

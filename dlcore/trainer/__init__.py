"""Training, evaluating, saving and loading models."""

from dlcore.trainer.fitting import fit
from dlcore.trainer.inference import evaluate, predict
from dlcore.trainer.loop import History
from dlcore.trainer.modelfile import load, save
from dlcore.trainer.settings import Settings

__all__ = ["History", "Settings", "evaluate", "fit", "load", "predict", "save"]

"""Training, evaluating, saving and loading models."""

from dlcore.trainer.callbacks import Callback
from dlcore.trainer.fitting import fit
from dlcore.trainer.history import History
from dlcore.trainer.inference import evaluate, predict
from dlcore.trainer.modelfile import load, save
from dlcore.trainer.settings import Settings

__all__ = ["Callback", "History", "Settings", "evaluate", "fit", "load", "predict", "save"]

"""Recipes, training, evaluation and run records."""

from coshkeras.evaluation.compare import compare_models
from coshkeras.evaluation.evaluate import evaluate
from coshkeras.evaluation.report import Report
from coshkeras.inference.attribution import explain
from coshkeras.inference.predictor import predict, unfamiliar
from coshkeras.training.auto_config import choose_recipe
from coshkeras.training.batches import Batches
from coshkeras.training.calibration import set_threshold
from coshkeras.training.fitting import fit
from coshkeras.training.recipes import Recipe, get_recipe
from coshkeras.training.trainer import Run, train

__all__ = [
    "Batches",
    "Recipe",
    "Report",
    "Run",
    "choose_recipe",
    "compare_models",
    "evaluate",
    "explain",
    "fit",
    "get_recipe",
    "predict",
    "set_threshold",
    "train",
    "unfamiliar",
]

"""Hyperparameter search with KerasTuner's Bayesian optimization."""

from coshkeras.tuning.hypermodels import (
    OBJECTIVE,
    CNNHyperModel,
    CoShNetHyperModel,
    MLPHyperModel,
    WavPoolHyperModel,
    ZooHyperModel,
)
from coshkeras.tuning.search import SearchResult, tune

__all__ = [
    "OBJECTIVE",
    "CNNHyperModel",
    "CoShNetHyperModel",
    "MLPHyperModel",
    "SearchResult",
    "WavPoolHyperModel",
    "ZooHyperModel",
    "tune",
]

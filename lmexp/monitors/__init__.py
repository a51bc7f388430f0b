"""Statistics and samples that are taken while a run trains, and leave it as it is."""

from lmexp.monitors.base import Monitor
from lmexp.monitors.built_in import Activations, Gradients, Samples, Weights
from lmexp.monitors.statistics import Statistic, maximum, mean, minimum, norm, norm_ratio, rms, total

__all__ = [
    "Activations",
    "Gradients",
    "Monitor",
    "Samples",
    "Statistic",
    "Weights",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "norm_ratio",
    "rms",
    "total",
]

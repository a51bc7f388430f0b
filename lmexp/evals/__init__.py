"""Evals: each turns its inputs into rows, and the rows' scores into metrics."""

from lmexp.evals.loss import Loss
from lmexp.evals.scoring import scorer

__all__ = ["Loss", "scorer"]

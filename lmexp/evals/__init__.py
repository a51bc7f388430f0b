"""Evals: each turns its inputs into rows, and the rows' scores into metrics."""

from lmexp.evals.choice import ArcEasy, HellaSwag, Piqa
from lmexp.evals.loss import Loss
from lmexp.evals.perplexity import Perplexity
from lmexp.evals.scoring import scorer

__all__ = ["ArcEasy", "HellaSwag", "Loss", "Perplexity", "Piqa", "scorer"]

"""Experiment trackers. The console and `metrics.jsonl` need none of them."""

from lmexp.loggers.guarded import Guarded
from lmexp.loggers.tensorboard import TensorBoard
from lmexp.loggers.wandb import Wandb

__all__ = ["Guarded", "TensorBoard", "Wandb"]

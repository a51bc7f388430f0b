"""The run folder: config, provenance, metrics and checkpoints."""

from lmexp.store.checkpoint import Checkpoint
from lmexp.store.folder import RunFolder, find_checkpoint, find_run, is_run

__all__ = ["Checkpoint", "RunFolder", "find_checkpoint", "find_run", "is_run"]

"""Train a few new weights beside frozen ones."""

from lmexp.adapters.lora import Lora

__all__ = ["Lora"]

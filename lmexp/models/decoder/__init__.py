"""The built-in decoder: its options, its layers and what it costs to run."""

from lmexp.models.decoder.model import Decoder

__all__ = ["Decoder"]

"""From overrides to a checked config, and from its nodes to objects."""

from lmexp.config.components import build
from lmexp.config.composition import Config, apply_overrides, compose

__all__ = ["Config", "apply_overrides", "build", "compose"]

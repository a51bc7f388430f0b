"""Keep replicas close while they train on different rows and exchange no gradients."""

from lmexp.sync.diloco import DiLoCo
from lmexp.sync.replicas import Replicas
from lmexp.sync.sparta import Sparta

__all__ = ["DiLoCo", "Replicas", "Sparta"]

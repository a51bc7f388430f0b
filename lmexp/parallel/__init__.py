"""Layouts: how a run is spread over ranks."""

from lmexp.parallel.deepspeed import DeepSpeed, DeepSpeedPipeline
from lmexp.parallel.native.mesh import Mesh

__all__ = ["DeepSpeed", "DeepSpeedPipeline", "Mesh"]

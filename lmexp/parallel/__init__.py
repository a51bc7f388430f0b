"""Layouts: how a run is spread over ranks."""

from lmexp.parallel.mesh import Mesh

__all__ = ["Mesh"]

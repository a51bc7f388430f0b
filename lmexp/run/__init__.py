"""A config turned into objects, and carried out in its folder."""

from lmexp.run.parts import Run

__all__ = ["Run"]

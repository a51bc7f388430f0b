"""Does a gain last as models grow? Ladders of runs, the scaling laws fitted to them, and a verdict."""

from lmexp.scaling.points import Point, read_points
from lmexp.scaling.study import Study, fit_laws

__all__ = ["Point", "Study", "fit_laws", "read_points"]

"""Layouts that run on DeepSpeed. The library itself loads only when one of them is used."""

from lmexp.parallel.deepspeed.layouts import DeepSpeed, DeepSpeedPipeline

__all__ = ["DeepSpeed", "DeepSpeedPipeline"]

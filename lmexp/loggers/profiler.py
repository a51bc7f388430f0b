"""A trace of a few steps, for Perfetto or TensorBoard."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from lmexp.hardware import Hardware


@contextmanager
def profiling(
    hardware: Hardware,
    folder: Path,
    *,
    enabled: bool,
    wait: int,
    warmup: int,
    active: int,
    shapes: bool,
    memory: bool,
    stacks: bool,
) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each step. Each rank writes its own file under `profile/`."""
    if not enabled:
        yield lambda: None
        return
    worker = f"rank{os.environ.get('RANK', 0)}"
    with torch.profiler.profile(
        activities=hardware.profiler_activities(),
        schedule=torch.profiler.schedule(wait=wait, warmup=warmup, active=active, repeat=1),
        on_trace_ready=torch.profiler.tensorboard_trace_handler(str(folder / "profile"), worker),
        record_shapes=shapes,
        profile_memory=memory,
        with_stack=stacks,
    ) as profiler:
        yield profiler.step

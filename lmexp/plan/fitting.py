"""`lmexp plan --fit`: the native layouts under which a run is estimated to fit, the quickest first."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lmexp.errors import UserError
from lmexp.models.config import divisors
from lmexp.models.experts import active_shares
from lmexp.parallel import Mesh
from lmexp.parallel.dims import ParallelDims
from lmexp.parallel.layout import Layout
from lmexp.plan.timing import NODE, step_time
from lmexp.plan.workload import RECOMPUTATIONS, Workload

MOST_SPLITS = 2  # of tp, stages, cp and ep at once
TOO_LARGE = "The memory is not enough."

Arrange = Callable[[Workload, Layout], ParallelDims]
"""It refuses a layout that some part of the run cannot work under."""


class Fit(NamedTuple):
    overrides: list[str]
    bytes_per_device: int
    bytes_sent_per_step: int
    time: float  # of a step, against the quickest layout's


def fitting_layouts(work: Workload, arrange: Arrange, flops_per_token: float) -> tuple[list[Fit], Counter[str]]:
    """And why the others do not."""
    if not work.device_bytes or work.shares_the_host:
        raise UserError("--fit needs the devices and their memory: add, say, hw=cuda hw.devices=8 hw.memory_gb=80.")
    _ = work.optimizer_bytes  # counted once for all
    found, reasons = [], Counter[str]()
    ranks, node = work.processes // work.spec.replicas, min(NODE, work.processes // work.spec.hardware.nodes)
    for keys in _candidates(ranks, node, has_experts=bool(active_shares(work.spec.model))):
        try:
            fits = sorted(_fits(work, arrange, flops_per_token, keys), key=lambda fit: fit.time)
            found += fits[:1]
            reasons.update([TOO_LARGE] * (not fits))
        except UserError as refusal:
            reasons[str(refusal)] += 1
    quickest = min((fit.time for fit in found), default=1)
    found = [fit._replace(time=round(fit.time / quickest, 2)) for fit in found]
    return sorted(found, key=lambda fit: (fit.time, len(fit.overrides), fit.bytes_per_device)), reasons


def _candidates(ranks: int, node: int, has_experts: bool) -> Iterator[dict[str, Any]]:
    sizes = divisors(ranks)
    few = [size for size in sizes if size <= NODE]
    for tp, stages, cp, ep in itertools.product(few, few, few, sizes if has_experts else [1]):
        keys: dict[str, Any] = {
            key: size for key, size in {"tp": tp, "stages": stages, "cp": cp, "ep": ep}.items() if size > 1
        }
        if len(keys) > MOST_SPLITS or ranks % (tp * stages * cp) or ranks % (tp * stages * ep):
            continue
        yield keys
        if (dp_size := ranks // (tp * stages)) > 1:
            yield keys | {"zero_stage": 3}
        if dp_size * tp > node > tp and dp_size * tp % node == 0:
            yield keys | {"zero_stage": 3, "replicate": dp_size * tp // node}


def _fits(work: Workload, arrange: Arrange, flops_per_token: float, keys: dict[str, Any]) -> Iterator[Fit]:
    """With ever more of sequence parallelism and recomputation, for as long as the memory that they save is of use."""
    choices = [keys, keys | {"sequence_parallel": True}] if "tp" in keys else [keys]
    for recomputation, chosen in itertools.product(RECOMPUTATIONS, choices):
        smallest = work.with_spec(activation_checkpointing=recomputation, micro_batch_size=1)
        try:
            if not smallest.fits(arrange(smallest, Mesh(**chosen))):
                continue
        except UserError:
            if chosen is keys:
                raise
            continue
        tried = smallest.with_spec(micro_batch_size=None)
        dims = arrange(tried, Mesh(**chosen))
        overrides = [
            f"parallel={'fsdp' if 'zero_stage' in chosen else 'auto'}",
            *(f"parallel.{key}={value}".lower() for key, value in chosen.items() if key != "zero_stage"),
            f"train.micro_batch_size={dims.micro_batch_size}",
            f"train.activation_checkpointing={recomputation}".lower(),
        ]
        time = step_time(tried.spec, dims, flops_per_token)
        yield Fit(overrides, tried.peak_bytes(dims), tried.bytes_sent(dims), time)
        if dims.micro_batches == 1 or not dims.zero_stage or len(dims.stages) > 1:  # no gather of weights to spare
            return

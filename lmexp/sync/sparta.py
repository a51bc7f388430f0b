"""SPARTA: replicas average a small share of their weights at a time, in the background."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from lmexp.contracts import SavedState, derive_seed
from lmexp.errors import UserError
from lmexp.optim.schedules import Interval, Steps, half_cosine
from lmexp.optim.standard import Momentum, Rate
from lmexp.shards import local
from lmexp.sync.partition import Partition
from lmexp.sync.peers import Peers, PendingMean, ring_bytes

FINAL_MOMENTUM = 0.99


class Exchange(NamedTuple):
    number: int  # from 0
    own: Tensor  # this replica's values when it started, of all weights end to end
    mean: PendingMean


@dataclass
class Sparta:
    """`method` says what becomes of a replica's own progress while a mean is under way."""

    total_steps: int
    seed: int
    p: Annotated[float, Field(ge=1e-6, le=1)] = 0.05
    every: Interval = 1
    delay: Steps = 0
    method: Literal["avg", "weight_update", "ema"] = "ema"
    correction: Rate = 1.0
    momentum: Momentum = 0.5
    nesterov: bool = False
    adaptive_momentum: bool = False
    momentum_warmup: Steps = 1000
    offload: bool = False

    order = 0  # before DiLoCo

    def __post_init__(self) -> None:
        self.groups = math.ceil(round(1 / self.p, 9))  # 1 / (1 / 49) is a little over 49
        for switch in ("nesterov", "adaptive_momentum"):
            if getattr(self, switch) and self.method != "ema":
                raise UserError(f"sync.sparta.{switch}=true has no effect without sync.sparta.method=ema.")

    def start(self, weights: dict[str, Tensor], peers: Peers, saved: SavedState | None) -> None:
        self.weights, self.peers = weights, peers
        self.partitions = {
            name: Partition(weight, self.groups, derive_seed(self.seed, "sparta", name))
            for name, weight in weights.items()
        }
        self.in_flight: deque[Exchange] = deque()
        self.velocity: dict[str, Tensor] = {}
        if saved is not None and saved.shapes:
            self._restore(saved)

    def after_step(self, step: int) -> None:
        if step % self.every or not self.weights:
            return
        number = step // self.every - 1
        own = torch.cat([local(self.weights[name]).take(indices) for name, indices in self._entries(number)])
        self.in_flight.append(Exchange(number, own.cpu() if self.offload else own, self.peers.start_mean(own)))
        while len(self.in_flight) > self.delay:
            self._apply(self.in_flight.popleft(), self._momentum_at(number + 1))
        if self.offload:
            for exchange in self.in_flight:
                exchange.mean.offload_if_done()

    def state(self) -> dict[str, Any]:
        """A round's groups are disjoint, so its exchanges in flight share tensors shaped like the weights."""
        state = {f"velocity/{name}": velocity for name, velocity in self.velocity.items()}
        for exchange in self.in_flight:
            for name, indices, own, mean in self._unpack(exchange):
                for kind, values in (("own", own), ("mean", mean)):
                    key = self._key(kind, name, exchange.number)
                    if key not in state:
                        state[key] = self._zeros(name)
                    local(state[key]).view(-1)[indices] = values
        numbers = [exchange.number for exchange in self.in_flight]
        return state | {"in_flight": torch.tensor([self._fingerprint(), *numbers])}

    def bytes_per_step(self, local_parameters: int, replicas: int) -> float:
        return ring_bytes(local_parameters / self.groups / self.every, replicas)

    def _apply(self, exchange: Exchange, momentum: float) -> None:
        for name, indices, own, mean in self._unpack(exchange):
            shard = local(self.weights[name])
            if self.method != "avg" and self.delay:
                progress = shard.take(indices) - own
                if self.method == "ema":
                    progress = self._smooth(name, indices, progress, momentum)
                mean = mean + self.correction * progress
            shard.view(-1)[indices] = mean.to(shard.dtype)  # train.deterministic refuses `put_`

    def _smooth(self, name: str, indices: Tensor, progress: Tensor, momentum: float) -> Tensor:
        if name in self.velocity:
            velocity = progress.lerp(local(self.velocity[name]).take(indices), momentum)
        else:
            self.velocity[name], velocity = self._zeros(name), progress
        local(self.velocity[name]).view(-1)[indices] = velocity
        return progress + momentum * velocity if self.nesterov else velocity

    def _momentum_at(self, exchanges: int) -> float:
        if not self.adaptive_momentum or exchanges <= self.momentum_warmup:
            return self.momentum
        progress = (exchanges - self.momentum_warmup) / (self.total_steps // self.every - self.momentum_warmup)
        return FINAL_MOMENTUM + (self.momentum - FINAL_MOMENTUM) * half_cosine(progress)

    def _entries(self, number: int) -> Iterator[tuple[str, Tensor]]:
        return ((name, partition.indices(number)) for name, partition in self.partitions.items())

    def _unpack(self, exchange: Exchange) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
        """For each weight: its name, the entries exchanged, and their own and mean values."""
        names, indices = zip(*self._entries(exchange.number), strict=True)
        sizes, device = [len(entries) for entries in indices], indices[0].device
        own, mean = (flat.to(device).float().split(sizes) for flat in (exchange.own, exchange.mean.wait()))
        return zip(names, indices, own, mean, strict=True)

    def _restore(self, saved: SavedState) -> None:
        def read(key: str, name: str) -> Tensor:
            return saved.read_like({key: self._zeros(name)})[key]

        names = [name for name in self.weights if f"velocity/{name}" in saved.shapes]
        self.velocity = {name: read(f"velocity/{name}", name) for name in names}
        fingerprint, *numbers = saved.read("in_flight").tolist()
        if fingerprint != self._fingerprint():  # a fork changed what these exchanges mean
            return
        parts: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        for name, partition in self.partitions.items():
            shards = cache(partial(read, name=name))
            for kind, number in product(("own", "mean"), numbers):
                shard = local(shards(self._key(kind, name, number)))
                parts[kind, number].append(shard.take(partition.indices(number)))
        for number in numbers:
            own, mean = torch.cat(parts["own", number]), torch.cat(parts["mean", number])
            self.in_flight.append(Exchange(number, own.cpu() if self.offload else own, PendingMean(mean)))

    def _key(self, kind: str, name: str, number: int) -> str:
        return f"{kind}/{self.partitions[name].round_of(number)}/{name}"

    def _fingerprint(self) -> int:
        return derive_seed(self.seed, self.groups, self.every, self.peers.count)

    def _zeros(self, name: str) -> Tensor:
        return torch.zeros_like(self.weights[name], dtype=torch.float32)

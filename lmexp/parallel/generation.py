"""Generation under any layout."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from lmexp.models import LanguageModel
from lmexp.models.generate import Runner
from lmexp.parallel.groups import ProcessGroups


class ShardedRunner(Runner):
    def __init__(self, model: LanguageModel, groups: ProcessGroups, forward: Callable[..., Tensor | None]) -> None:
        super().__init__(model, groups.device)
        self.forward, self.in_lockstep = forward, groups.dims.zero_stage > 0 or groups.dims.ep > 1
        self.sharing_rows = groups.group("pp", "cp", "tp", host_only=True)
        self.replica = groups.group("pp", "dp_replicate", "dp_shard", "tp")

    def logits(self, input_ids: Tensor, positions: Tensor | None) -> Tensor | None:
        return self.forward(input_ids, positions, None)

    def agree(self, tokens: list[int]) -> list[int]:
        chosen = torch.tensor(tokens)
        if self.sharing_rows:  # whose last rank is on the last stage
            dist.broadcast(chosen, group=self.sharing_rows, group_src=self.sharing_rows.size() - 1)
        return chosen.tolist()

    def on_any_rank(self, holds: bool) -> bool:
        count = torch.tensor(int(holds))
        if self.replica:
            dist.all_reduce(count, group=self.replica)
        return bool(count)

"""The embedding, the head and the loss, with the vocabulary divided among the tensor-parallel ranks."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn import functional

from lmexp.contracts import IGNORED
from lmexp.models import compute_dtype, mix_in
from lmexp.models.kernels.cross_entropy import Scale, at_columns, one_hot
from lmexp.models.logits import LinearLogits, Logits
from lmexp.parallel.native.collectives import shared_out, summed


def split_vocabulary(model: Any, layers: list[Any], mesh: DeviceMesh) -> None:
    parts = {}  # a tied weight stays tied
    for layer in layers:
        if (whole := layer.weight) not in parts:
            part = distribute_tensor(whole.detach(), mesh, [Shard(0)], src_data_rank=None)
            parts[whole] = nn.Parameter(part, whole.requires_grad)
        mix_in(SplitEmbedding if isinstance(layer, nn.Embedding) else SplitOutput, layer)
        layer.weight, layer.mesh = parts[whole], mesh
        layer.first_id = mesh.get_local_rank() * math.ceil(len(whole) / mesh.size())
    if layers and model.head is not None:
        mix_in(SplitHead, model.head)


class SplitRows(nn.Module):
    weight: Any
    mesh: DeviceMesh
    first_id: int

    def own_rows(self, ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each id's row on this rank, and whether it has one."""
        is_own = (ids >= self.first_id) & (ids < self.first_id + count)
        return (ids - self.first_id) * is_own, is_own


class SplitEmbedding(SplitRows):
    def forward(self, ids: Tensor) -> Tensor:
        weight = self.weight.to_local()
        rows, is_own = self.own_rows(ids, len(weight))
        return summed(functional.embedding(rows, weight) * is_own[..., None], self.mesh)


class SplitHead(nn.Module):
    vocab_size: int

    def in_chunks(self, features: Tensor, targets: Tensor | None) -> Logits:
        return SplitLogits(features, self, targets, self.vocab_size)


class SplitLogits(LinearLogits):
    """Only cross-entropy and z-loss can do without the other ranks' logits."""

    head: Any
    sums = Logits.sums

    def _operands(self) -> tuple[Tensor, Tensor]:
        features = shared_out(self.features, self.head.output.mesh)
        return features.to(compute_dtype(features)), self.weight.to_local()

    def _kernel(self, logits: Tensor, targets: Tensor, scale: Scale, z_loss: Tensor | None = None) -> Tensor:
        output = self.head.output
        own = output.own_rows(targets, logits.size(1))
        return self._compiled(split_cross_entropy_)(logits, targets, scale, z_loss, *own, output.mesh.get_group())

    def _of_targets(self, logits: Tensor, targets: Tensor) -> Tensor:
        columns, is_own = self.head.output.own_rows(targets, logits.size(1))
        chosen = at_columns(logits, columns).float() * is_own
        dist.all_reduce(chosen, group=self.head.output.mesh.get_group())
        return chosen

    def _whole(self, logits: Tensor) -> Tensor:
        whole: Any = {"shape": torch.Size([len(logits), self.vocab_size]), "stride": (self.vocab_size, 1)}
        return DTensor.from_local(logits, self.head.output.mesh, [Shard(1)], run_check=False, **whole).full_tensor()


class SplitOutput(SplitRows):
    def forward(self, hidden: Tensor) -> Tensor:
        logits: Any = functional.linear(
            DTensor.from_local(hidden, self.mesh, [Replicate()], run_check=False), self.weight
        )
        return logits.full_tensor()


def split_cross_entropy_(
    logits: Tensor, targets: Tensor, scale: Scale, z_loss: Tensor | None, columns: Tensor, is_own: Tensor, group: Any
) -> Tensor:
    """As `cross_entropy_`, from this rank's columns. Only three numbers a token travel."""
    largest = logits.amax(dim=1, keepdim=True).float()
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    exact = logits - largest
    sums = torch.stack([at_columns(exact, columns) * is_own, exact.exp_().sum(dim=1)])
    dist.all_reduce(sums, group=group)
    (chosen, total), counted, ones = sums[..., None], (targets != IGNORED)[:, None], is_own[:, None].float()
    if scale is not None:
        exact.div_(total if z_loss is None else total / (1 + 2 * z_loss * (largest + total.log())))
        if torch.compiler.is_compiling():  # a scatter would have it store the fp32 probabilities
            exact.sub_(one_hot(exact, columns) * ones)
        else:
            exact.scatter_add_(1, columns[:, None], -ones)
        logits.copy_(exact.mul_(counted * scale))
    return ((total.log() - chosen) * counted)[:, 0]

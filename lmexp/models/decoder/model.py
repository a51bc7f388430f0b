"""The built-in decoder, whose options cover Llama, GPT-2 and the original Transformer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lmexp.errors import UserError
from lmexp.models.base import StagedModel, compute_dtype
from lmexp.models.decoder import costs
from lmexp.models.decoder.config import DecoderConfig
from lmexp.models.decoder.layers import Block, Embedding, Head
from lmexp.models.decoder.positions import angles, rope_tables
from lmexp.models.kernels.attention import AttentionContext, Kernel, attention_mask, cpu_kernel, first_keys, fuses_gqa
from lmexp.models.kernels.flex import flex_runs
from lmexp.models.kernels.loss import LMHead, fusable_cross_entropy_


@dataclass(kw_only=True, eq=False, repr=False)
class Decoder(DecoderConfig, StagedModel):
    """A causal Transformer. Its keyword arguments are the fields of `DecoderConfig`."""

    def __post_init__(self) -> None:
        derived = [key for key in ("kv_heads", "mlp_width", "context_length") if getattr(self, key) is None]
        super().__post_init__()
        embedding, head = Embedding(self), Head(self)
        if self.tie_embeddings:
            head.output.weight = embedding.tokens.weight
        StagedModel.__init__(self, embedding, [Block(self) for _ in range(self.layers)], head, self.width)
        self.trained_length = self.seq_len
        self.resolved_config = {key: getattr(self, key) for key in derived}

    def block_context(self, hidden: Tensor, positions: Tensor | None) -> AttentionContext:
        kernel = self._choose_kernel(hidden, packed=positions is not None)
        mask = attention_mask(kernel, hidden, positions)
        places = torch.arange(hidden.size(1), device=hidden.device)[None] if positions is None else positions
        return AttentionContext(
            kernel, mask, self._rope(hidden, places), first_keys(positions), fuses_gqa=fuses_gqa(hidden)
        )

    def _choose_kernel(self, hidden: Tensor, packed: bool) -> Kernel:
        dropout, dtype = self.attention_dropout if self.training else 0.0, compute_dtype(hidden)
        if hidden.is_cpu:
            return cpu_kernel(hidden.size(1), dtype, dropout)
        heads = self.heads, self.kv_heads, self.head_size
        return "flex" if packed and not dropout and flex_runs(hidden.device, dtype, *heads) else "sdpa"

    def _rope(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor] | None:
        if self.positions != "rotary":
            return None
        angle = angles(positions, self.head_size, self.rotary_base, self.rotary_scaling)
        return rope_tables(angle, compute_dtype(hidden))

    def next_logits(self, input_ids: Tensor, cache: dict) -> Tensor:
        assert self.embedding is not None and self.head is not None, "a pipeline stage cannot generate"
        length = input_ids.size(1)
        start = length - 1 if cache else 0
        positions = torch.arange(start, length, device=input_ids.device)[None]
        hidden = self.embedding(input_ids[:, start:], positions)
        context = AttentionContext("sdpa", None, self._rope(hidden, positions), kv_cache=cache)
        for block in self.blocks.values():
            hidden = block(hidden, context)
        return self.head(hidden[:, -1])

    def initial_weight(self, name: str, generator: torch.Generator) -> Tensor:
        shape = self.get_parameter(name).shape
        if self.is_norm_or_bias(name):
            return super().initial_weight(name, generator)
        std = self.init_std
        if name.endswith(("attention.out.weight", "mlp.down.weight")):
            # The residual stream sums two of these per block, and should not grow with depth.
            std *= 0 if self.zero_init_outputs else (2 * self.layers) ** -0.5
        return torch.empty(shape).normal_(std=std, generator=generator)

    def tensor_parallel_plan(self, ranks: int) -> dict[str, Literal["column", "row", "heads"]]:
        for key in ("heads", "kv_heads", "mlp_width"):
            if getattr(self, key) % ranks:
                raise UserError(
                    f"parallel.tp={ranks} does not divide model.{key}={getattr(self, key)}: "
                    "change one of them, or use parallel=fsdp."
                )
        columns = ["attention.q", "attention.k", "attention.v", "mlp.up", *["mlp.gate"] * self.gated]
        plan: dict[str, Literal["column", "row", "heads"]] = dict.fromkeys(columns, "column")
        plan |= {"attention.out": "row", "mlp.down": "row"}
        if self.qk_norm:
            plan |= {"attention.q_norm": "heads", "attention.k_norm": "heads"}
        return plan

    def compile_loss(self, compiler: Callable[[Callable], Callable]) -> None:
        for layer in self.modules():
            if isinstance(layer, LMHead):
                layer.cross_entropy_ = compiler(fusable_cross_entropy_)

    def vocabulary_names(self) -> set[str]:
        return {"embedding.tokens.weight", "head.output.weight"}

    def flops_per_token(self, seq_len: int) -> float:
        return costs.flops_per_token(self, seq_len)

    def activation_bytes(
        self, rows: int, seq_len: int, element_size: int, device_type: str, mixed: bool = False
    ) -> tuple[int, int]:
        return (
            costs.block_bytes(self, rows, seq_len, element_size, device_type, mixed),
            costs.head_bytes(self, rows * seq_len, element_size, device_type, mixed),
        )

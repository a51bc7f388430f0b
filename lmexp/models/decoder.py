"""The built-in decoder, whose options cover the families from the original Transformer to Gemma 3."""

import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lmexp.contracts import resolved_config_of
from lmexp.models import init
from lmexp.models.base import Factors, Piece, StagedModel
from lmexp.models.config import DecoderConfig
from lmexp.models.context import Context
from lmexp.models.kernels.attention import Mask, mask_for, two_way_mask
from lmexp.models.layers import compute_dtype, inherits
from lmexp.models.logits import Logits
from lmexp.models.parts import Embedding, Head, make_block, make_end
from lmexp.models.positions import rope_of
from lmexp.models.reports import with_joint_backward

DERIVED = ("kv_heads", "mlp_width", "context_length")  # from the other sizes, where they are None
TOKENWISE = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.ModuleDict)


class Decoder(StagedModel):
    """A causal Transformer. Its keyword arguments are the fields of `DecoderConfig`."""

    embedding: Embedding | None
    head: Head | None
    not_called = ("block_context", "__post_init__")

    def __init__(self, **options: Any) -> None:
        self.config = config = DecoderConfig(**options)
        init.check_transfers(config)
        builds: dict[str, Any] = {
            f"blocks.{index}.": functools.partial(make_block, config, index) for index in range(config.layers)
        }
        for key, base in (("head", Head), ("embedding", Embedding)):
            builds[f"{key}."] = functools.partial(make_end, config, key, base)
        # Each has a fixed seed, so that a part's random buffers are the same on every rank, and after a resume.
        pieces = [Piece(*each, seed) for seed, each in enumerate(builds.items())]
        *blocks, head, embedding = (piece.build_seeded() for piece in pieces)
        super().__init__(embedding, blocks, head, config.width)
        self.pieces = init.pieces_by_parameter(self, config, pieces)
        if config.tie_embeddings:
            head.output.weight = embedding.tokens.weight
        self.vocab_size, self.reports_values = config.vocab_size, config.has_parts
        self.context_length, self.trained_length = config.context_length, config.seq_len
        self.causal, self.needs_positions = config.causal, not config.causal  # or a token would see the padding
        self.shares_prefixes = not any(config.windows)  # which would count the padding
        self.resolved_config = dict(self._resolved(options))

    __init__.__wrapped__ = DecoderConfig.__init__  # type: ignore[attr-defined]  # whose signature is the schema

    def features(self, inputs: Tensor, context: Context) -> Tensor:
        """From ids to what the head's last layer takes. A stage of a pipeline does its part of that."""
        hidden = inputs if self.embedding is None else self.embedding(inputs, context)
        for index in self.config.order:
            hidden = self.run_block(index, hidden, context)
        return hidden if self.head is None else self.head.features(hidden, context)

    def run_block(self, index: int, hidden: Tensor, context: Context) -> Tensor:
        """A block gets a context of its own, from which a recomputation can start again."""
        if str(index) not in self.blocks:  # another stage has it
            return hidden
        if (window := self.config.windows[index]) not in context.by_window:
            context.by_window[window] = self.for_layers(context, hidden, window)
        context.place += 1
        own = context.by_window[window].replace(place=context.place, carry=context.carry, given_carry=context.carry)
        hidden = self.blocks[str(index)](hidden, own)
        hidden, context.carry = with_joint_backward(hidden, own.carry, context.carry)
        return hidden

    def for_layers(self, context: Context, hidden: Tensor, window: int | None) -> Context:
        """With the mask and RoPE's tables that the layers of this window share."""
        config, dtype = self.config, compute_dtype(hidden)
        heads = config.heads, config.key_width // config.head_size, config.head_size
        rows, positions = hidden, context.given_positions
        if context.slices:  # the kernel will see whole rows
            rows, positions = hidden.new_empty(len(hidden), context.slices.length, 0), context.slices.positions
        if context.cache:
            mask = Mask("sdpa", context.cache.visible(window))
        elif not self.causal:
            mask = two_way_mask(rows, dtype, positions, window)
        else:
            mask = mask_for(rows, dtype, positions, window, heads, config.attention_dropout * self.training)
        rope_of_size = functools.partial(rope_of, config, context.positions, window, dtype)
        rope = {config.head_size: rope_of_size(config.head_size)}
        return context.replace(
            window=window, mask=mask, rope=rope, rope_of_size=rope_of_size, heads=config.heads, by_window={}
        )

    def chunked_logits(self, inputs: Tensor, context: Context) -> Logits:
        if self.has_own_forward:
            return super().chunked_logits(inputs, context)
        return self._through_head(self.features(inputs, context), context.targets)

    def forward(
        self, inputs: Tensor, positions: Tensor | None = None, targets: Tensor | None = None, per_row: bool = False
    ) -> Tensor:
        """As any model's, for a script or a subclass to call. Training goes through `chunked_logits`."""
        context = Context(inputs, positions)
        if self.embedding is None:  # this call brings a later stage no ids
            del context.input_ids
        logits = self._through_head(self.features(inputs, context), targets)
        return logits.head(logits.features) if targets is None or self.head is None else logits.loss(per_row)

    def _through_head(self, features: Tensor, targets: Tensor | None) -> Logits:
        if self.head is None:
            return Logits(features, nn.Identity(), targets, self.vocab_size)
        return self.head.in_chunks(features, targets)

    @property
    def has_own_forward(self) -> bool:
        """Then it is run as any whole model is, which is given no context."""
        return not inherits(self, Decoder, "forward")

    @property
    def computes_as_configured(self) -> bool:  # type: ignore[override]
        """Whether a pass runs only what the config describes: no layer has a method beyond that. Hooks aside."""
        return not any(map(_adds_code, self.modules()))

    @property
    def kv_cache_length(self) -> float:
        return 0 if self.has_own_forward or not self.causal else math.inf

    def initial_weight(self, name: str, generator: torch.Generator) -> Tensor:
        if self.is_norm_or_bias(name):
            return init.scaled_gain(self.config, super().initial_weight(name, generator), self.transfer_factors(name))
        std = init.deviation_of(self.config, name, self.transfer_factors(name))
        return torch.empty(self.get_parameter(name).shape).normal_(std=std, generator=generator)

    def transfer_factors(self, name: str) -> Factors:
        return init.factors_of(self, self.config, name)

    def vocabulary_names(self) -> set[str]:
        return {"embedding.tokens.weight", "head.output.weight"}

    def block_order(self) -> list[int]:
        return self.config.order

    def block_windows(self) -> list[int | None]:
        return self.config.windows

    def _resolved(self, options: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """The sizes that were derived, and what the first block's parts made of their keys' `auto`."""
        yield from ((key, getattr(self.config, key)) for key in DERIVED if options.get(key) is None)
        if self.config.base_width:
            yield "base_final_gain", self.config.base_final_gain or init.DEFAULT_FINAL_GAIN
        for key, part in self.block_modules()[0].named_children():
            given = getattr(options.get(key), "keywords", {})
            if found := {name: each for name, each in resolved_config_of(part).items() if given.get(name) == "auto"}:
                yield key, found


def _adds_code(layer: nn.Module) -> bool:
    kinds = [kind for kind in type(layer).__mro__ if kind is not nn.Module]  # to which libraries add helpers
    methods = [each for kind in kinds for name, each in vars(kind).items() if name != "__init__"]
    functions = [each for each in (*methods, *vars(layer).values()) if inspect.isroutine(each)]
    homes = {str(getattr(each, "__module__", None) or "builtins").partition(".")[0] for each in functions}
    may_mix = type(layer).forward.__module__.startswith("torch.") and not isinstance(layer, TOKENWISE)
    return may_mix or not homes <= {"lmexp", "torch", "builtins"}

"""The decoder's parts, in the order in which a token meets them, and how a config chooses each."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lmexp.errors import UserError
from lmexp.models.config import DecoderConfig, LayerConfig
from lmexp.models.context import Context
from lmexp.models.kernels.fused import RMSNorm, ZeroCenteredRMSNorm, squared_relu
from lmexp.models.layers import class_of, compute_dtype, hooks_of, inherits
from lmexp.models.logits import LinearLogits, Logits
from lmexp.models.positions import sinusoids
from lmexp.models.splitting import SplitPlan, plan_of_children

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": functional.silu,
    "geglu": partial(functional.gelu, approximate="tanh"),
    "gelu": partial(functional.gelu, approximate="tanh"),
    "gelu_exact": functional.gelu,
    "relu": functional.relu,
    "squared_relu": squared_relu,
}


class Embedding(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.width)
        self.encoding = config.positions
        # Always under sinusoids, as in the original Transformer, or the waves would drown the tokens.
        self.scaled = config.scale_embeddings or config.positions == "sinusoidal"
        if config.positions == "learned":
            self.positions = nn.Embedding(config.context_length or 0, config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, input_ids: Tensor, context: Context) -> Tensor:
        hidden = self.tokens(input_ids)
        if self.scaled:
            hidden = hidden * hidden.size(-1) ** 0.5
        if self.encoding == "learned":
            hidden = hidden + self.positions(context.positions)
        elif self.encoding == "sinusoidal":
            hidden = hidden + sinusoids(context.positions, hidden.size(-1)).to(hidden.dtype)
        return self.dropout(hidden)


class Block(nn.Module):
    mlp_takes_context = False

    def __init__(self, config: DecoderConfig, layer_index: int | None = None) -> None:
        super().__init__()
        self.config = config = config.of_layer(layer_index)
        self.post_norm, self._output_of = config.post_norm, config.reports.take
        before, after = config.branch_norms != "after", config.branch_norms != "before"
        self.attention_norm = make_norm(config) if before else nn.Identity()
        self.attention = make_attention(config)
        self.attention_output_norm = make_norm(config) if after else None
        self.mlp_norm = make_norm(config) if before else nn.Identity()
        self.mlp = make_mlp(config)
        self.mlp_takes_context = _takes_context(self.mlp)
        self.mlp_output_norm = make_norm(config) if after else None
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        def normed(norm: nn.Module, values: Tensor) -> Tensor:
            return norm(values.to(hidden.dtype)).to(hidden.dtype)  # CUDA's autocast would widen the stream

        def branch(part: nn.Module, output_norm: nn.Module | None, hidden: Tensor, *others: Any) -> Tensor:
            output = self._output_of(part(hidden, *others), part, hidden)
            return self.dropout(output if output_norm is None else normed(output_norm, output))

        for_mlp = [context] if self.mlp_takes_context else []
        if self.post_norm:
            hidden = normed(self.attention_norm, hidden + branch(self.attention, None, hidden, context))
            return normed(self.mlp_norm, hidden + branch(self.mlp, None, hidden, *for_mlp))
        hidden = hidden + branch(self.attention, self.attention_output_norm, self.attention_norm(hidden), context)
        return hidden + branch(self.mlp, self.mlp_output_norm, self.mlp_norm(hidden), *for_mlp)

    def tensor_parallel_plan(self, ranks: int) -> SplitPlan:
        return plan_of_children(self, ranks)


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig, layer_index: int | None = None) -> None:
        super().__init__()
        self.config = config.of_layer(layer_index)
        self.head_size = config.head_size
        self.dropout = config.attention_dropout
        self.q = nn.Linear(config.width, config.query_width, bias=bool(config.bias))
        self.k = nn.Linear(config.width, config.key_width, bias=bool(config.bias))
        self.v = nn.Linear(config.width, config.key_width, bias=bool(config.bias))
        widths = (config.query_width, config.key_width) if config.qk_norm == "all_heads" else [config.head_size] * 2
        self.q_norm, self.k_norm = (rms_norm(config, width) if config.qk_norm else None for width in widths)
        self.query_gain = config.attention_scale and config.attention_scale / config.head_size**-0.5
        self.out = nn.Linear(config.query_width, config.width, bias=config.bias is True)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        return self.out(self.attend(hidden, context))

    def attend(self, hidden: Tensor, context: Context) -> Tensor:
        """The heads' outputs side by side, as `out` takes them."""
        q, k, v = self.qkv(hidden, context)
        return context.attend(q, k, v, self.dropout if self.training else 0.0).transpose(1, 2).flatten(2)

    def qkv(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Each as `[rows, heads, length, head size]`, after QK-norm and RoPE."""
        inputs = hidden.to(compute_dtype(hidden))  # once, where autocast would cast and store it three times
        layers = (self.q, self.q_norm), (self.k, self.k_norm), (self.v, None)
        q, k, v = (self._heads(layer(inputs), norm, hidden.dtype) for layer, norm in layers)
        return context.rotate(q if self.query_gain in (None, 1) else q * self.query_gain), context.rotate(k), v

    def _heads(self, features: Tensor, norm: nn.Module | None, norm_dtype: torch.dtype) -> Tensor:
        spans_heads = self.config.qk_norm == "all_heads"
        if norm is not None and spans_heads:
            features = norm(features.to(norm_dtype)).to(features.dtype)
        # The head count comes from the features, since tensor parallelism leaves a rank only some heads.
        heads = features.unflatten(-1, (-1, self.head_size)).transpose(1, 2)
        return heads if norm is None or spans_heads else norm(heads.to(norm_dtype)).to(heads.dtype)

    def tensor_parallel_plan(self, ranks: int) -> SplitPlan:
        self.config.check_divides(ranks, "heads", "kv_heads")
        norms: SplitPlan = {} if self.q_norm is None else {"q_norm": "heads", "k_norm": "heads"}
        return {"q": "column", "k": "column", "v": "column", "out": "row", **norms}


class MLP(nn.Module):
    def __init__(self, config: DecoderConfig, layer_index: int | None = None) -> None:
        super().__init__()
        self.config = config.of_layer(layer_index)
        inner, bias = config.inner_width, config.bias is True
        self.activation = ACTIVATIONS[config.activation]
        self.gate = nn.Linear(config.width, inner, bias=bias) if config.gated else None
        self.up = nn.Linear(config.width, inner, bias=bias)
        self.down = nn.Linear(inner, config.width, bias=bias)

    def forward(self, hidden: Tensor) -> Tensor:
        inputs = hidden.to(compute_dtype(hidden))
        if self.gate is None:
            return self.down(self.activation(self.up(inputs)))
        return self.down(self.activation(self.gate(inputs)) * self.up(inputs))

    def tensor_parallel_plan(self, ranks: int) -> SplitPlan:
        self.config.check_divides(ranks, "mlp_width")
        gate: SplitPlan = {} if self.gate is None else {"gate": "column"}
        return {"up": "column", "down": "row", **gate}


class Head(nn.Module):
    compile_backend: str | None = None  # a layout sets it

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config, self.vocab_size = config, config.vocab_size
        self.norm = nn.Identity() if config.post_norm else make_norm(config)
        self.output = nn.Linear(config.width, config.vocab_size, bias=False)

    def features(self, hidden: Tensor, context: Context) -> Tensor:
        """On whole rows."""
        return self.norm(hidden)

    def logits(self, features: Tensor) -> Tensor:
        """On any tokens, such as a chunk `[n, width]`."""
        return self.output(features)

    def forward(self, features: Tensor) -> Tensor:
        logits, cap = self.logits(features), self.config.logit_cap
        return cap * (logits.float() / cap).tanh() if cap else logits

    def in_chunks(self, features: Tensor, targets: Tensor | None) -> Logits:
        logits = (LinearLogits if self.is_matrix else Logits)(features, self, targets, self.vocab_size)
        logits.compile_backend = self.compile_backend
        return logits

    @property
    def is_matrix(self) -> bool:
        """Whether a call is one product that nothing watches, so that a kernel may take its place."""
        is_product = type(self.output).forward is nn.Linear.forward and "forward" not in vars(self.output)
        is_changed = hooks_of(self) or hooks_of(self.output) or self.config.logit_cap
        return is_product and self.output.bias is None and inherits(self, Head, "forward", "logits") and not is_changed


def make_block(config: DecoderConfig, layer_index: int) -> nn.Module:
    layer = config.of_layer(layer_index)
    block = _make_part(config.block or Block, config=layer, layer_index=layer_index)
    if config.has_parts:
        _check_call(block, "hidden", "context")
        if isinstance(block, Block) and isinstance(getattr(block, "mlp", None), nn.Module):
            block.mlp_takes_context = _takes_context(block.mlp)  # which a subclass may have replaced
        if isinstance(block, Block) and inherits(block, Block, "forward"):
            _check_call(block.attention, "hidden", "context")
            _check_call(block.mlp, "hidden", *["context"] * block.mlp_takes_context)
        layer.reports.collect_in(block)
    return block


def make_end(config: DecoderConfig, key: str, base: type[nn.Module]) -> nn.Module:
    """The embedding or the head."""
    part = _make_part(getattr(config, key) or base, config=config)
    if not isinstance(part, base):
        raise UserError(
            f"model.{key} must be a subclass of lmexp.models.{base.__name__}, and {type(part).__name__} is not."
        )
    return part


def make_attention(config: DecoderConfig) -> nn.Module:
    """The one that `model.attention` names."""
    return _make_branch(config.attention, config.of_layer()) if config.attention else Attention(config)


def make_mlp(config: DecoderConfig) -> nn.Module:
    """The one that `model.mlp` names."""
    return _make_branch(config.mlp, config.of_layer()) if config.mlp else MLP(config)


def make_norm(config: DecoderConfig) -> nn.Module:
    """The one that `model.norm` names."""
    if callable(config.norm):
        return _make_part(config.norm, config=config, width=config.width)
    if config.norm == "rms":
        return rms_norm(config, config.width)
    return nn.LayerNorm(config.width, config.norm_eps, bias=config.bias is True)


def rms_norm(config: DecoderConfig, width: int) -> nn.RMSNorm:
    return (ZeroCenteredRMSNorm if config.zero_centered_gains else RMSNorm)(width, config.norm_eps)


def _make_branch(factory: Callable[..., Any], config: LayerConfig) -> nn.Module:
    part = _make_part(factory, config=config, layer_index=config.layer_index)
    config.reports.collect_from(part)
    return part


def _make_part(factory: Callable[..., Any], **offered: Any) -> nn.Module:
    """Call it with those of the offered values that its signature names, or with all if it passes them on."""
    parameters = inspect.signature(factory).parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values()) and "config" not in parameters
    part = factory(**{name: value for name, value in offered.items() if takes_any or name in parameters})
    if not isinstance(part, nn.Module):
        raise UserError(f"A part of the decoder must be a torch.nn.Module, and {type(part).__name__} is not.")
    return part


def _takes_context(part: nn.Module) -> bool:
    return "context" in inspect.signature(part.forward).parameters


def _check_call(part: nn.Module, *arguments: str) -> None:
    try:
        inspect.signature(part.forward).bind(*arguments)
    except TypeError:
        raise UserError(f"{class_of(part).__name__}.forward must take ({', '.join(arguments)}).") from None

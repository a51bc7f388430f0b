"""Find the logical matrices in a stored weight, which a Hugging Face model may transpose or fuse."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from lmexp.contracts import DeclaresMatrices


class WeightLayout(NamedTuple):
    """How a weight holds its `[outputs, inputs]` matrices."""

    transposed: bool = False
    parts: tuple[int, ...] = (1,)  # the relative heights of matrices fused along the outputs
    repeats: int = 1  # how often that pattern recurs: once a head, where q, k and v are interleaved

    def split(self, weight: Tensor) -> tuple[Tensor, ...]:
        """A `[repeats, rows, inputs]` view of each matrix."""
        stacked = (weight.T if self.transposed else weight).unflatten(0, (self.repeats, -1))
        unit = stacked.size(1) // sum(self.parts)
        return stacked.split([part * unit for part in self.parts], dim=1)


def weight_layout(model: nn.Module, path: str) -> WeightLayout | None:
    """The layout of the layer at `path`. transformers marks fused layers by their names alone."""
    layer: Any = model.get_submodule(path)
    if isinstance(layer, DeclaresMatrices) and isinstance(layer.matrices, int):
        return WeightLayout(parts=(1,) * layer.matrices) if layer.matrices else None
    transposed = hasattr(layer, "nf")  # the outputs of transformers' Conv1D, and of its copies in remote code
    name = path.rpartition(".")[2]
    if name == "gate_up_proj":
        return WeightLayout(transposed, (1, 1))
    config = _transformers_config(model) if name in ("c_attn", "qkv_proj", "Wqkv", "query_key_value") else None
    if config is None:
        return WeightLayout(transposed)
    heads = config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    outputs = layer.weight.shape[transposed]
    kv_heads = (outputs // head_width - heads) // 2
    if kv_heads < 1 or heads % kv_heads or outputs != (heads + 2 * kv_heads) * head_width:
        return WeightLayout(transposed)
    interleaved = name == "query_key_value" or (name == "c_attn" and not transposed)
    return WeightLayout(transposed, (heads // kv_heads, 1, 1), kv_heads if interleaved else 1)


def _transformers_config(model: nn.Module) -> Any:
    configs = (getattr(module, "config", None) for module in model.modules())
    return next((config for config in configs if hasattr(config, "num_attention_heads")), None)

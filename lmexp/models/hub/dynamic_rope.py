"""LongRoPE and dynamic scaling choose their frequencies by length. Make that each document's own length.

transformers takes the longest in the batch, padding included, and dynamic scaling also remembers earlier batches.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map


def unscaled_length(config: Any) -> int | None:
    """The length beyond which the frequencies change, if they ever do."""
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = []
    for each in [value for value in rope.values() if isinstance(value, dict)] or [rope]:  # by layer type, or one
        if "dynamic" in str(each.get("rope_type", each.get("type"))):
            lengths.append(config.max_position_embeddings)
        elif each.keys() & {"long_factor", "long_mscale"}:
            lengths.append(each.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    return min(lengths, default=None)


def scale_by_document(transformer: Any) -> bool:
    """Returns whether it could: remote code and multimodal positions go their own ways."""
    layers = [layer for layer in transformer.modules() if hasattr(layer, "original_max_seq_len")]
    if transformer.is_custom_code() or not layers or any(hasattr(layer, "mrope_section") for layer in layers):
        return False
    for layer in layers:
        layer.register_forward_hook(_tables_by_document, with_kwargs=True)
    return True


def _tables_by_document(rope: nn.Module, args: tuple, kwargs: dict[str, Any], tables: Any) -> Any:
    """Overwrite each document's cosines and sines with those that it would get alone."""
    given = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
    positions = given["position_ids"]
    lengths = _document_lengths(positions)
    # In rising order from the shortest there is, which makes dynamic scaling forget a longer one.
    for length in sorted({1, *lengths.unique().tolist()}):
        alone = rope.forward(**given | {"position_ids": torch.arange(length, device=positions.device)[None]})
        chosen = lengths == length
        tree_map(lambda ours, own, at=chosen: ours.index_put_((at,), own[0, positions[at]]), tables, alone)
    return tables


def _document_lengths(positions: Tensor) -> Tensor:
    """For each token, the last position of its document plus one."""
    starts = positions == 0
    starts[:, 0] = True
    documents = starts.flatten().cumsum(dim=0) - 1
    return positions[starts.roll(-1, dims=1)][documents].view_as(positions) + 1

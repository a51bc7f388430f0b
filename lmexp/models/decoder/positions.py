"""Positions as angles, for rotary and sinusoidal encodings.

The frequencies are recomputed in fp32 on every pass: a buffer would be cast along with the model.
"""

import math
from typing import Any

import torch
from torch import Tensor


def angles(positions: Tensor, width: int, base: float, scaling: dict[str, Any] | None = None) -> Tensor:
    """One fp32 angle for each position and each pair of features."""
    exponents = torch.arange(0, width, 2, dtype=torch.float32, device=positions.device) / width
    frequencies = 1.0 / base**exponents
    if scaling:
        frequencies = scale_rope(frequencies, scaling)
    return positions[..., None] * frequencies


def scale_rope(frequencies: Tensor, scaling: dict[str, Any]) -> Tensor:
    """Stretch to a longer context: every frequency, or as Llama 3 does, only those that turn rarely."""
    slowed = frequencies / scaling["factor"]
    if scaling["type"] == "linear":
        return slowed
    turns = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return slowed.lerp(frequencies, ((turns - low) / (high - low)).clamp(0, 1))


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Sine and cosine in alternate features."""
    angle = angles(positions, width, base=10000.0)
    return torch.stack([angle.sin(), angle.cos()], dim=-1).flatten(-2)[..., :width]


def rope_tables(angle: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The two tables that `ApplyRoPE` takes, from `[rows, length, pairs]` angles."""
    cos, sin = angle.cos().unsqueeze(1), angle.sin().unsqueeze(1)
    return torch.cat([cos, cos], dim=-1).to(dtype), torch.cat([-sin, sin], dim=-1).to(dtype)

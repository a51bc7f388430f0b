"""The monitors that lmexp ships."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, NonNegativeFloat

from lmexp.monitors.base import Generate, Monitor, Statistics
from lmexp.monitors.statistics import maximum, norm, norm_ratio, rms

if TYPE_CHECKING:
    from torch import Tensor


class Gradients(Monitor):
    def gradient(self, name: str, gradient: Tensor) -> Statistics:
        return {"grad_norm": norm(gradient)}


class Weights(Monitor):
    def weight(self, name: str, weight: Tensor, update: Tensor) -> Statistics:
        return {"weight_norm": norm(weight), "update_ratio": norm_ratio(update, weight)}


class Activations(Monitor):
    def activation(self, block: str, hidden: Tensor) -> Statistics:
        return {"activation_rms": rms(hidden)}

    def attention(self, block: str, logits: Tensor) -> Statistics:
        return {"max_attention_logit": maximum(logits)}


@dataclass
class Samples(Monitor):
    prompts: tuple[str, ...] = ("\n",)
    chat: bool = False
    max_tokens: Annotated[int, Field(gt=0, le=131_072)] = 48
    temperature: NonNegativeFloat = 0.8

    def report(self, generate: Generate) -> dict[str, str]:
        options = {"chat": self.chat, "max_tokens": self.max_tokens, "temperature": self.temperature}
        return {
            f"samples/{index}": ("" if self.chat else prompt) + generate(prompt, seed=index, **options)
            for index, prompt in enumerate(self.prompts)
        }

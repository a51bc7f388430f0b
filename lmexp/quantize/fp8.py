"""Float weights, with a linear layer's products in FP8 by torchao's row-wise recipes."""

from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from lmexp.console import import_quietly
from lmexp.errors import UserError
from lmexp.models.base import LanguageModel
from lmexp.models.kernels.grouped import GroupedLinear
from lmexp.quantize.mode import Mode

ALIGNMENT = 16  # of every side of a product


@dataclass
class Fp8(Mode):
    """Scales are powers of two, so the micro-batch changes only what underflows. `tensorwise` lacks that."""

    recipe: Literal["rowwise", "rowwise_with_gw_hp"] = "rowwise"
    experts: bool = False  # in FP8 they run one by one, which is far slower than their one kernel in bf16

    takes_experts = True
    feature = "fp8"

    def __post_init__(self) -> None:
        if find_spec("torchao") is None:
            raise UserError("quantize=fp8 needs torchao: pip install 'lmexp[torchao]'.")
        if self.head:
            raise UserError("quantize=fp8 leaves the head in float: set quantize.head=false.")

    def apply(self, model: LanguageModel) -> None:
        super().apply(model)
        layer: Any
        for name, layer in model.named_modules():
            if getattr(layer, "mode", None) is not self:
                continue
            rows, columns = layer.weight.shape
            rows //= layer.matrices if isinstance(layer, GroupedLinear) else 1
            if rows % ALIGNMENT or columns % ALIGNMENT:
                raise UserError(
                    f"FP8 needs widths that are multiples of {ALIGNMENT}, and {name} has {[rows, columns]}: change "
                    "model.width, model.head_width or model.mlp_width."
                )
        import_quietly("torchao.float8")
        self.settings = {native: _settings(self.recipe, native) for native in (False, True)}

    def project(self, tokens: Tensor, weight: Tensor, training: bool) -> Tensor:
        from torchao.float8.float8_linear import matmul_with_hp_or_float8_args

        padded = functional.pad(tokens, (0, 0, 0, -len(tokens) % ALIGNMENT if len(tokens) else ALIGNMENT))
        with torch.autocast(tokens.device.type, enabled=False):
            operands = padded, weight.to(tokens.dtype).T
            return matmul_with_hp_or_float8_args.apply(*operands, *self.settings[runs_natively(tokens)])[: len(tokens)]


def runs_natively(tokens: Tensor) -> bool:
    """The row-wise kernels need Hopper or later, and give only bf16."""
    return tokens.is_cuda and tokens.dtype == torch.bfloat16 and torch.cuda.get_device_capability(tokens.device)[0] >= 9


@cache
def _settings(recipe: str, native: bool) -> tuple[Any, Any]:
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=not native)
    return Float8Linear(ALIGNMENT, ALIGNMENT, device="meta", config=config).linear_mm_config, config

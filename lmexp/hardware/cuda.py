"""NVIDIA's GPUs."""

import importlib.util
import os
import shutil
from dataclasses import dataclass
from typing import Any

from lmexp.errors import UserError
from lmexp.hardware.accelerator import Accelerator
from lmexp.hardware.base import Feature, Hardware


@dataclass
class Cuda(Accelerator):
    tf32: bool = True  # for the fp32 products of a mixed-precision run; precision=fp32 means fp32

    device_type = "cuda"
    default_backend = "nccl"
    rounds_shapes = True
    pins_memory = True
    visibility_variable = "CUDA_VISIBLE_DEVICES"

    def resolve(self) -> Hardware:
        if "PYTORCH_ALLOC_CONF" not in os.environ:  # the user's, which the older name would hide
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # lets train.deterministic hold
        return self

    def require_feature(self, feature: Feature) -> None:
        if feature == "int8" and importlib.util.find_spec("torchao") is None:
            raise UserError("On a GPU, quantize needs torchao's int8 kernel: pip install 'lmexp[torchao]'.")

    def prefers_bf16(self) -> bool:
        return self.device_count() == 0 or self.module.is_bf16_supported(including_emulation=False)

    def prefers_compiling(self) -> bool:
        """Triton builds its launchers with the host's C compiler, and needs Volta or later."""
        if self.device_count() == 0:  # a plan for another machine
            return True
        has_c_compiler = any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"]))
        return has_c_compiler and self.runs_triton(self.device_type) and self._properties().major >= 7

    def memory_bytes(self) -> float | None:
        """All of it and not what is free, so that a resume chooses as the first attempt did."""
        return super().memory_bytes() or (self._properties().total_memory if self.device_count() else None)

    def allow_fast_fp32(self, allowed: bool) -> None:
        import torch

        torch.set_float32_matmul_precision("high" if allowed and self.tf32 else "highest")

    def _properties(self) -> Any:
        first = self.device_ids[0] if self.device_ids else 0
        return self.module.get_device_properties(first if first < self.module.device_count() else 0)

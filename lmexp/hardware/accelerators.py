"""Devices with memory of their own."""

import importlib
import importlib.util
import os
import sys
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from lmexp.errors import UserError
from lmexp.hardware.base import Hardware
from lmexp.hardware.cpu import Cpu

if TYPE_CHECKING:
    import torch

# Dense 16-bit TFLOP/s from the makers' data sheets. The first name found in the device's wins.
PEAK_TFLOPS = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "GAUDI2": 432,
    "GAUDI3": 1678,
}


class Accelerator(Hardware):
    """Any device that torch has a module for."""

    @property
    def module(self) -> Any:
        import torch

        return getattr(torch, self.device_type)

    @property
    def device(self) -> "torch.device":
        import torch

        return torch.device(self.device_type, self.device_index)

    def device_count(self) -> int:
        return self.module.device_count()

    def require(self, processes: int, compile: bool) -> None:
        present = self.device_count()
        if present == 0:
            raise UserError(f"torch finds no {self.device_type} device here: check the driver, or use hw=cpu.")
        if max(self.device_ids or [processes - 1]) >= present:
            raise UserError(
                f"This node has {present} {self.device_type} device(s), too few for {processes} process(es) "
                f"on devices {self.device_ids or list(range(processes))}: lower hw.devices, or use hw=cpu."
            )

    def activate(self, local_rank: int = 0, local_processes: int = 1) -> None:
        # A launcher such as srun may show each process only its own device.
        super().activate(local_rank if self.device_count() > 1 else 0, local_processes)
        if hasattr(self.module, "set_device"):
            self.module.set_device(self.device_index)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.module.manual_seed(seed)

    def name(self) -> str:
        named = hasattr(self.module, "get_device_name")
        return self.module.get_device_name(self.device_index) if named else self.device_type

    def peak_memory_bytes(self) -> int:
        import torch

        return torch.accelerator.max_memory_allocated(self.device_index)

    def flops_per_second(self, dtype: "torch.dtype") -> float | None:
        known = (tflops * 1e12 for name, tflops in PEAK_TFLOPS.items() if name in self.name())
        return self.peak_flops or next(known, None)


@dataclass
class Cuda(Accelerator):
    tf32: bool = True  # for the fp32 products of a mixed-precision run; precision=fp32 means fp32

    device_type = "cuda"
    default_backend = "nccl"
    pins_memory = True

    def resolve(self) -> Hardware:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # lets train.deterministic hold
        return self

    def prefers_bf16(self) -> bool:
        return self.device_count() == 0 or self.module.is_bf16_supported(including_emulation=False)

    def allow_fast_fp32(self, allowed: bool) -> None:
        import torch

        torch.set_float32_matmul_precision("high" if allowed and self.tf32 else "highest")


@dataclass
class Gaudi(Accelerator):
    lazy: bool = False

    device_type = "hpu"
    default_backend = "hccl"
    compile_backend = "hpu_backend"
    static_shapes = True

    def resolve(self) -> Hardware:
        os.environ["PT_HPU_LAZY_MODE"] = str(int(self.lazy))
        os.environ.setdefault("PT_ENABLE_INT64_SUPPORT", "1")
        return self

    @staticmethod
    def installed() -> bool:
        return "habana_frameworks" in sys.modules or importlib.util.find_spec("habana_frameworks") is not None

    @property
    def module(self) -> Any:
        importlib.import_module("habana_frameworks.torch")  # adds torch.hpu
        return super().module

    @property
    def device(self) -> "torch.device":
        import torch

        return torch.device(self.device_type)  # a process holds one card, which has no index

    @property
    def process_group_backend(self) -> str:
        importlib.import_module("habana_frameworks.torch.distributed.hccl")  # reads LOCAL_RANK
        return super().process_group_backend

    def device_count(self) -> int:
        return self.module.device_count() if self.installed() else 0

    def require(self, processes: int, compile: bool) -> None:
        if not self.installed():
            raise UserError(
                "hw=gaudi needs Intel Gaudi software and its PyTorch bridge (habana_frameworks): install them "
                "as docs.habana.ai describes, or use hw=cpu. `lmexp plan` works without them."
            )
        if compile and self.lazy:
            raise UserError("Gaudi compiles only in eager mode: set hw.lazy=false or train.compile=false.")
        super().require(processes, compile)

    def mark_step(self) -> None:
        if self.lazy:
            importlib.import_module("habana_frameworks.torch.core").mark_step()

    def peak_memory_bytes(self) -> int:
        return self.module.max_memory_allocated()


class Auto(Hardware):
    """Whatever `torch.accelerator` finds, or else the CPU."""

    default_backend = ""  # left to the hardware that is found

    def resolve(self) -> Hardware:
        if Gaudi.installed():  # its mode must be set before torch loads, so torch cannot be asked
            return Gaudi(**asdict(self)).resolve()
        import torch

        found = torch.accelerator.current_accelerator(check_available=True)
        if found is None:
            return Cpu(**asdict(self))
        if found.type == Cuda.device_type:
            return Cuda(**asdict(self)).resolve()
        backend = self.backend or torch.distributed.get_default_backend_for_device(found)
        other = Accelerator(**asdict(self))
        other.device_type, other.backend = found.type, backend
        return other

"""Devices with memory of their own: what they all share, NVIDIA's GPUs, Intel's Gaudi, and finding the kind at hand."""

import importlib
import importlib.util
import os
import shutil
import sys
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from lmexp.errors import UserError
from lmexp.hardware.base import Feature, Hardware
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
    "NVIDIA A100": 312,
    "L40S": 362,
    "GAUDI2": 432,
    "GAUDI3": 1678,
}
# The bridge makes these up as it loads, and under srun every node would then look for rank 0 on itself.
INVENTED_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")


class Accelerator(Hardware):
    """Any device that torch has a module for."""

    visibility_variable = ""  # in the environment, the list of the devices that a job may use

    @property
    def module(self) -> Any:
        import torch

        return getattr(torch, self.device_type)

    @property
    def device(self) -> "torch.device":
        import torch

        return torch.device(self.device_type, self.device_index)

    @property
    def visible(self) -> list[str]:
        """The driver's names for devices 0, 1 and so on. Empty unless the environment narrows them."""
        return os.environ.get(self.visibility_variable, "").replace(",", " ").split()

    def device_count(self) -> int:
        return self.module.device_count()

    def require(self, processes: int, compile: bool) -> None:
        present, wanted = self.device_count(), self.device_ids or list(range(processes))
        if present == 0:
            raise UserError(f"torch finds no {self.device_type} device here: check the driver, or use hw=cpu.")
        if max(wanted) >= present:
            raise UserError(
                f"This node has {present} {self.device_type} device(s), too few for {processes} process(es) "
                f"on devices {wanted}: lower hw.devices, or use hw=cpu."
            )
        names = [self._driver_name(index) for index in wanted[:processes]]
        if self.launcher == "deepspeed" and names != [str(index) for index in range(len(names))]:
            raise UserError(
                f"DeepSpeed's launcher would take the node's first devices, and not {', '.join(names)}: "
                "set hw.launcher=torchrun, which starts every layout."
            )

    def activate(self, local_rank: int = 0, local_processes: int = 1) -> None:
        present = self.device_count()
        if present == 1:  # a launcher such as srun may show each process only its own device
            local_rank = 0
        elif local_processes > present:
            raise UserError(f"This node has {present} devices for {local_processes} processes: start fewer.")
        super().activate(local_rank, local_processes)
        self._take_device(shares_node=local_processes > 1 and present > 1)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.module.manual_seed(seed)

    def name(self) -> str:
        return self.module.get_device_name() if hasattr(self.module, "get_device_name") else self.device_type

    def peak_memory_bytes(self) -> int:
        import torch

        return torch.accelerator.max_memory_allocated(self.device_index)

    def flops_per_second(self, dtype: "torch.dtype") -> float | None:
        known = (tflops * 1e12 for name, tflops in PEAK_TFLOPS.items() if name in self.name())
        return self.peak_flops or next(known, None)

    def _driver_name(self, index: int) -> str:
        return self.visible[index] if self.visible else str(index)

    def _take_device(self, shares_node: bool) -> None:
        if hasattr(self.module, "set_device"):
            self.module.set_device(self.device_index)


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


@dataclass
class Gaudi(Accelerator):
    """Through Intel's bridge to torch. docs/reference/hardware.md names the pages that this follows."""

    lazy: bool = False

    device_type = "hpu"
    default_backend = "hccl"
    compile_backend = "hpu_backend"
    static_shapes = True
    visibility_variable = "HABANA_VISIBLE_MODULES"

    @staticmethod
    def installed() -> bool:
        return "habana_frameworks" in sys.modules or importlib.util.find_spec("habana_frameworks") is not None

    def resolve(self) -> Hardware:
        os.environ["PT_HPU_LAZY_MODE"] = str(int(self.lazy))
        os.environ.setdefault("PT_ENABLE_INT64_SUPPORT", "1")
        if self.installed():
            _load_bridge()
        return self

    @property
    def device(self) -> "torch.device":
        import torch

        return torch.device(self.device_type)  # a process holds one card, which has no index

    def device_count(self) -> int:
        """Counting acquires no card, so a launcher may ask. The bridge's count includes the hidden ones."""
        present = self.module.device_count() if self.installed() else 0
        return min(present, len(self.visible) or present)

    def require(self, processes: int, compile: bool) -> None:
        if not self.installed():
            raise UserError(
                "hw=gaudi needs Intel Gaudi software and its PyTorch bridge (habana_frameworks): install them "
                "as docs.habana.ai describes, or use hw=cpu. `lmexp plan` works without them."
            )
        if compile and self.lazy:
            raise UserError("Gaudi compiles only in eager mode: set hw.lazy=false or train.compile=false.")
        super().require(processes, compile)

    def require_feature(self, feature: Feature) -> None:
        if feature == "dtensor" and self.lazy:
            raise UserError("Gaudi shards weights only in eager mode: set hw.lazy=false, or use parallel=ddp.")
        if feature == "deepspeed":
            raise UserError(
                "Intel supports only its own fork of DeepSpeed on Gaudi, and lmexp needs the public one: "
                "use parallel=fsdp or parallel=pipeline."
            )
        if feature in ("int8", "fp8"):
            raise UserError(f"lmexp has {feature} products only for CPUs and CUDA: on Gaudi, use quantize=none.")

    def activate(self, local_rank: int = 0, local_processes: int = 1) -> None:
        import torch._dynamo

        super().activate(local_rank, local_processes)
        torch._dynamo.config.automatic_dynamic_shapes = False  # the loss's last chunk would bring them in

    def seed(self, seed: int) -> None:
        import torch

        torch.manual_seed(seed)  # the bridge wraps this one, to seed compiled graphs as well as the card

    def mark_step(self) -> None:
        if self.lazy:
            importlib.import_module("habana_frameworks.torch.core").mark_step()

    def peak_memory_bytes(self) -> int:
        return self.module.max_memory_allocated()

    def _take_device(self, shares_node: bool) -> None:
        """By the variable that the bridge derives from LOCAL_RANK as it loads, before a worker knows its rank."""
        if shares_node or self.device_ids or self.visible:  # otherwise any free card will do
            os.environ["HLS_MODULE_ID"] = self._driver_name(self.device_index)
        self.module.init()  # now, or torch's device mesh would choose again


def _load_bridge() -> None:
    """It adds `torch.hpu`, the hccl backend and the compiler, and acquires no card."""
    unset = [name for name in INVENTED_VARIABLES if name not in os.environ]
    try:
        importlib.import_module("habana_frameworks.torch.distributed.hccl")
    except (AssertionError, ImportError, OSError) as error:
        raise UserError(
            f"Gaudi's bridge does not load: {error} It needs the version of torch that its release names, "
            "and hw.lazy=true needs Intel's own build of that."
        ) from None
    for name in unset:
        os.environ.pop(name, None)
    import torch

    # In lazy mode it moves `torch.save` to pickle protocol 4, which a weights-only load elsewhere refuses.
    torch.save = partial(torch.save, pickle_protocol=torch.serialization.DEFAULT_PROTOCOL)


class Auto(Hardware):
    """Whatever `torch.accelerator` finds, or else the CPU."""

    default_backend = ""  # left to the hardware that is found

    def resolve(self) -> Hardware:
        settings = asdict(self)
        # Asking torch loads it, so each candidate sets its environment first.
        cuda = Cuda(**settings).resolve()
        if Gaudi.installed() and (gaudi := Gaudi(**settings).resolve()).device_count():
            return gaudi
        import torch

        found = torch.accelerator.current_accelerator(check_available=True)
        if found is None:
            return Cpu(**settings)
        if found.type == cuda.device_type:
            return cuda
        other = Accelerator(**settings)
        other.device_type = found.type
        other.backend = self.backend or torch.distributed.get_default_backend_for_device(found)
        return other

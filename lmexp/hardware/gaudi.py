"""Intel's Gaudi cards, through its bridge to torch. docs/hardware.md names the pages that this follows."""

import importlib
import importlib.util
import os
import sys
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from lmexp.errors import UserError
from lmexp.hardware.accelerator import Accelerator
from lmexp.hardware.base import Feature, Hardware

if TYPE_CHECKING:
    import torch

# The bridge makes these up as it loads, and under srun every node would then look for rank 0 on itself.
INVENTED_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")


@dataclass
class Gaudi(Accelerator):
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

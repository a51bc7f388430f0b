"""The calls that Gaudi needs, against a stand-in for the vendor's package."""

import os
import subprocess
import sys

import pytest

STAND_IN = {
    "__init__.py": "",
    "torch/__init__.py": """
import os, types, torch
print("loaded in mode", os.environ["PT_HPU_LAZY_MODE"])
torch.hpu = types.SimpleNamespace(device_count=lambda: 8, max_memory_allocated=lambda: 123)
""",
    "torch/core.py": "def mark_step(): print('marked')",
    "torch/distributed/__init__.py": "",
    "torch/distributed/hccl.py": "import os; print('hccl on', os.environ['LOCAL_RANK'])",
}
SCRIPT = """
import sys
from lmexp.commands import train
from lmexp.hardware import Gaudi
from lmexp.launch.place import Place, join

assert "torch" not in sys.modules, "the mode must be set first"
hardware = Gaudi(lazy=sys.argv[1] == "lazy").resolve()
hardware.require(8, compile=False)
import torch.distributed
torch.distributed.init_process_group = lambda backend, **_: print(backend)
join(Place(rank=3, processes=8, local_rank=3, local_processes=8), hardware)
hardware.mark_step()
print(hardware.device, hardware.compile_backend, hardware.peak_memory_bytes())
"""


@pytest.mark.parametrize("mode", ["eager", "lazy"])
def test_the_calls_and_their_order(tmp_path, mode):
    for name, source in STAND_IN.items():
        path = tmp_path / "habana_frameworks" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    lines = subprocess.check_output([sys.executable, "-c", SCRIPT, mode], env=env, text=True).splitlines()
    marks = ["marked"] if mode == "lazy" else []
    assert lines == [f"loaded in mode {len(marks)}", "hccl on 3", "cpu:gloo,hpu:hccl", *marks, "hpu hpu_backend 123"]

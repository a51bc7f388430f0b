"""What a job will be given when Hydra's submitit launcher starts it."""

import re
from collections.abc import Mapping
from typing import Any

from lmexp.config import Config
from lmexp.launch.jobs import check_devices
from lmexp.run.setup import Setup, resolve_setup


def submitted_setup(config: Config, launcher: Mapping[str, Any]) -> Setup:
    """With the ranks that the job will have. The node that submits it need not have their devices."""
    nodes, tasks, setup = launcher["nodes"], launcher["tasks_per_node"], resolve_setup(config)
    if tasks > 1:
        check_devices(setup.hardware, tasks)
        return resolve_setup(config, nodes * tasks)
    wants_gpus = config["hw"]["_target_"] != "lmexp.hardware.Cpu"
    devices = setup.hardware.devices or (_gpus_per_node(launcher) if wants_gpus else None)
    if nodes == 1 and (not devices or setup.layout.data_parallel == "never"):
        return setup
    return resolve_setup(config, nodes * (devices or 1))


def _gpus_per_node(launcher: Mapping[str, Any]) -> int | None:
    in_gres = re.search(r"gpu(?::[^:,]+)?:(\d+)", launcher.get("gres") or "")
    return launcher.get("gpus_per_node") or launcher.get("gpus_per_task") or (int(in_gres[1]) if in_gres else None)

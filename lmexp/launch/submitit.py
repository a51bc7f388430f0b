"""What a job will be given when Hydra's submitit launcher starts it."""

import re
from collections.abc import Mapping
from typing import Any

from lmexp.config import Config
from lmexp.launch.jobs import check_devices
from lmexp.run import Run


def submitted_run(config: Config, launcher: Mapping[str, Any]) -> Run:
    """With the ranks that the job will have. The node that submits it need not have their devices."""
    nodes, tasks = launcher["nodes"], launcher["tasks_per_node"]
    if tasks > 1:
        run = Run(config, processes=nodes * tasks)
        check_devices(run, tasks)
        return run
    run = Run(config)
    wants_gpus = config["hw"]["_target_"] != "lmexp.hardware.Cpu"
    devices = run.hardware.devices or (_gpus_per_node(launcher) if wants_gpus else None)
    if nodes == 1 and (not devices or run.layout.data_parallel == "never"):
        return run
    return Run(config, processes=nodes * (devices or 1))


def _gpus_per_node(launcher: Mapping[str, Any]) -> int | None:
    in_gres = re.search(r"gpu(?::[^:,]+)?:(\d+)", launcher.get("gres") or "")
    return launcher.get("gpus_per_node") or launcher.get("gpus_per_task") or (int(in_gres[1]) if in_gres else None)

"""When torchrun restarts its ranks, they go on in the folder that they had."""

import os
import sys
from pathlib import Path

from lmexp.launch.job_store import connect
from lmexp.launch.rendezvous import uses_agent_store
from lmexp.run.opening import new_folder_name

_named: list[Path] = []  # a script may start several runs


def default_folder(prefix: str = "") -> Path:
    """A new name, which torchrun's store remembers for this command."""
    env, name = os.environ, new_folder_name(prefix)
    if uses_agent_store() and int(env.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        store = connect((env["MASTER_ADDR"], int(env["MASTER_PORT"])), "lmexp/folders", timeout_minutes=1)
        name = Path(store.compare_set(repr((sys.argv, len(_named))), "", str(name)).decode())
        _named.append(name)
    return name

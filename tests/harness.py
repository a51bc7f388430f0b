"""Run the real command, or a function on real ranks, in processes forked after torch's slow imports."""

import functools
import json
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import chdir, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

import psutil

TIMEOUT_SECONDS = 1200  # against a hang: the longest command takes four minutes, and longer on a slow host
ROOT = Path(__file__).parents[1]
PYTHON = (sys.executable,)
FIRST_ENVIRONMENT = dict(os.environ)

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.preload"])


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def output(self):
        """Both streams, on one line."""
        return " ".join((self.stdout + self.stderr).split())

    @property
    def json(self):
        return json.loads(self.stdout)


class Started:
    """A command that is still running."""

    def __init__(self, arguments, folder, env):
        self.logs = Path(tempfile.mkdtemp(dir=folder.parent))
        self.process = FORKS.Process(target=_main, args=(arguments, folder, env, self.logs))
        with _server_for(env):
            self.process.start()
        self.pid = self.process.pid

    def wait(self, status=0):
        """Its output, once it has exited with `status` (any, if None)."""
        if (exit_status := self._exit_status()) is None:
            for process in [*psutil.Process(self.pid).children(recursive=True), self.process]:
                process.kill()
        done = Finished(exit_status, *((self.logs / name).read_text() for name in ("1", "2")))
        assert status in (None, done.status), f"exit {done.status}\n{done.stdout}\n{done.stderr}"
        return done

    def _exit_status(self):
        self.process.join(TIMEOUT_SECONDS)
        return self.process.exitcode


class Spawned(Started):
    """The same in a fresh interpreter, which has yet to import anything."""

    def __init__(self, command, folder, env, stdout):
        self.logs = Path(tempfile.mkdtemp(dir=folder.parent))
        with (self.logs / "1").open("w") as out, (self.logs / "2").open("w") as err:
            self.process = subprocess.Popen(command, cwd=folder, env=env, stdout=stdout or out, stderr=stdout or err)
        self.pid = self.process.pid

    def _exit_status(self):
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(TIMEOUT_SECONDS)


class Command:
    def __init__(self, folder):
        self.folder = folder

    def start(self, *arguments, env=None):
        return Started([str(argument) for argument in arguments], self.folder, os.environ | (env or {}))

    def spawn(self, *arguments, env=None, through=PYTHON, output=None):
        """`through` is what gets `-m lmexp`, and `output` a descriptor for both streams."""
        command = [str(each) for each in (*through, "-m", "lmexp", *arguments)]
        return Spawned(command, self.folder, os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}), output)

    def __call__(self, *arguments, status=0, env=None):
        return self.start(*arguments, env=env).wait(status)


def _server_for(env):
    """The one that has imported transformers too, unless `env` changes a setting that this import has read."""
    import torch

    # The import may also start CUDA, which a fork cannot use.
    if torch.cuda.device_count() or _hub_settings(env) != _hub_settings(FIRST_ENVIRONMENT):
        return nullcontext()
    return patch.object(forkserver, "connect_to_new_process", _server_with_transformers().connect_to_new_process)


def _hub_settings(env):
    return {name: value for name, value in env.items() if name.startswith(("HF_", "TRANSFORMERS_", "XDG_", "HOME"))}


@functools.cache
def _server_with_transformers():
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["tests.preload_transformers"])
    with chdir(ROOT):
        server.ensure_running()
    return server


def _main(arguments, folder, env, logs):
    assert "tests.preload" in sys.modules, "every command would spend seconds on importing torch"
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for descriptor in (1, 2):
        os.dup2(os.open(logs / str(descriptor), os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = ["lmexp", *arguments]
    from lmexp.commands import main

    main()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_ranks(count, function, *arguments):
    """What `function(*arguments)`, defined at a module's top level, returns on each of `count` gloo ranks."""
    import torch.multiprocessing

    with tempfile.TemporaryDirectory() as folder:
        job = (count, Path(folder), dict(os.environ), function, arguments)
        with _server_for(os.environ):
            torch.multiprocessing.start_processes(_rank, job, count, start_method="forkserver")
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def _rank(rank, count, folder, env, function, arguments):
    import torch.distributed as dist

    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    os.environ.update(env, GLOO_SOCKET_IFNAME="lo", **{key: str(value) for key, value in place.items()})
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=count)
    try:
        (folder / str(rank)).write_bytes(pickle.dumps(function(*arguments)))
    except BaseException:
        traceback.print_exc()  # the first rank to be reported may be one that only lost its peer
        raise
    dist.barrier()
    dist.destroy_process_group()


def read_metrics(run, key=None):
    """A run's records without the timings, or the values of one key."""
    records = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    if key:
        return [record[key] for record in records if key in record]
    return [{key: value for key, value in record.items() if not key.startswith("perf/")} for record in records]


def read_checkpoint(run, prefix="model/"):
    """Tensors of a run's last checkpoint, read by torch alone."""
    import torch
    import torch.distributed.checkpoint as dcp

    folder = max(Path(run, "checkpoints").glob("step_*"), key=lambda path: int(path.name[5:]))
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in entries.items()
        if name.startswith(prefix) and hasattr(entry, "size")
    }
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}

"""A researcher's session in a real Jupyter kernel."""

import os
import sys

import pytest

from lmexp import open_run
from tests.experiments import assert_close, wait_for_step
from tests.harness import ROOT, TIMEOUT_SECONDS, read_metrics

CELL = """
import torch
SCALE = {scale}
class Signs(torch.optim.Optimizer):
    def __init__(self, params, lr: float = 0.01, **unused):
        super().__init__(params, dict(lr=lr))
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= SCALE * group["lr"] * weight.grad.tanh()
"""


class Notebook:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT_SECONDS)

    def __call__(self, cell):
        """What the cell printed."""
        shown = []
        reply = self.client.execute_interactive(cell, output_hook=shown.append, timeout=TIMEOUT_SECONDS)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return "".join(message["content"].get("text", "") for message in shown)

    def interrupted(self, cell, run, step):
        """The name of the exception that ended the cell."""
        request = self.client.execute(cell, stop_on_error=False)
        wait_for_step(run, step)
        assert open_run(run).status == "running"
        self.manager.interrupt_kernel()
        while (reply := self.client.get_shell_msg(timeout=TIMEOUT_SECONDS))["parent_header"]["msg_id"] != request:
            pass
        return reply["content"].get("ename")


@pytest.fixture
def notebook(tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path)})
    session = Notebook(manager)
    yield session
    session.client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.full
def test_a_session(notebook, small, tmp_path, lmexp):
    notebook(f"import lmexp\nown = {[*small, 'optimizer=sgd', 'optimizer._target_=__main__.Signs', 'train.steps=3']}")
    notebook(CELL.format(scale=1))
    shown = notebook("for seed in 0, 1: print(lmexp.train(*own, f'seed={seed}', f'run.dir=runs/{seed}').status)")
    assert shown.count("finished") == 2 and "step 3/3" in shown and "\x1b" not in shown

    notebook(CELL.format(scale=1))  # running a cell again changes no code
    notebook("lmexp.train(*own, 'parallel=ddp', 'run.dir=two_ranks')")
    assert_close(tmp_path / "two_ranks", tmp_path / "runs" / "0", 1e-5)
    assert "has changed" not in notebook("lmexp.resume('runs/0')")

    notebook(CELL.format(scale=2))
    assert "Your code has changed" in notebook("try: lmexp.resume('runs/0')\nexcept Exception as error: print(error)")
    assert "Your code has changed" in notebook("lmexp.resume('runs/0', config_dir='.')")
    notebook("lmexp.train(*own, 'seed=2', 'run.dir=runs/2')")
    assert sorted(group["n"] for group in lmexp("compare", "runs", "--json").json["groups"]) == [1, 2]

    for layout in ("single", "ddp"):
        cell = f"lmexp.train(*own, 'train.steps=100000', 'parallel={layout}', 'run.dir={layout}')"
        assert notebook.interrupted(cell, tmp_path / layout, step=3) == "KeyboardInterrupt"
        stopped = open_run(tmp_path / layout)
        assert stopped.status == "stopped" and (stopped.path / "checkpoints" / f"step_{stopped.step}").is_dir()
        notebook(f"lmexp.resume('{layout}', 'parallel=single', 'train.stop_at={stopped.step + 1}')")
        assert read_metrics(stopped.path, "step") == list(range(1, stopped.step + 2))

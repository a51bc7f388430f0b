"""TensorBoard."""

import json
import textwrap
from importlib.util import find_spec
from typing import Any

from lmexp.contracts import Metrics, RunInfo
from lmexp.errors import UserError


class TensorBoard:
    """Event files in the run folder: `tensorboard/steps`, and the same curves in `tensorboard/tokens`."""

    def __init__(self) -> None:
        if find_spec("tensorboard") is None:
            raise UserError("This logger needs tensorboard: pip install 'lmexp[tensorboard]', or use logger=none.")
        self.by_tokens: Any = None

    def start(self, run: RunInfo) -> None:
        self.folder = run.folder / "tensorboard"
        self.by_step = self._open("steps", first=run.step + 1)
        self._add_text("config", json.dumps(run.config, indent=2, ensure_ascii=False), run.step)

    def log(self, record: Metrics) -> None:
        step, tokens = int(record["step"]), int(record["tokens"])
        if self.by_tokens is None:
            self.by_tokens = self._open("tokens", first=tokens)
        for name, value in record.items():
            if isinstance(value, str):
                self._add_text(name, value, step)
            elif name != "step" and value is not None:
                self.by_step.add_scalar(name, value, step)
                if "/" in name:
                    self.by_tokens.add_scalar(f"by_tokens/{name}", value, tokens)

    def finish(self, status: str) -> None:
        self.by_step.close()
        if self.by_tokens is not None:
            self.by_tokens.close()

    def _add_text(self, name: str, text: str, step: int) -> None:
        """An indented block is shown as it is, where other text would be read as Markdown."""
        self.by_step.add_text(name, textwrap.indent(text, "    "), step)

    def _open(self, axis: str, first: int) -> Any:
        """A writer that hides what a crashed attempt logged from `first` on."""
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(str(self.folder / axis), purge_step=first, flush_secs=10)

"""Weights & Biases."""

import shlex
import sys
from typing import Any, Literal

from pydantic import PositiveFloat

from lmexp.console import warn
from lmexp.contracts import Metrics, RunInfo


class Wandb:
    """One wandb run per lmexp run, continued after a resume.

    wandb's history cannot be taken back, so after a crash a new run, given the folder's records, replaces the old.

    Without a login or an answer from the server it records offline, for `wandb sync` to upload later.
    """

    def __init__(
        self,
        project: str = "lmexp",
        entity: str | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
        tags: list[str] | None = None,
        timeout_seconds: PositiveFloat = 30.0,
    ) -> None:
        self.project = project
        self.entity = entity
        self.mode = mode
        self.tags = tags
        self.timeout_seconds = timeout_seconds

    def start(self, run: RunInfo) -> None:
        import wandb

        mode = self.mode or wandb.setup().settings.mode
        if mode in ("offline", "dryrun", "disabled"):
            self.run = self._open(run, mode)
        else:
            try:
                self.run = self._connect(run)
            except (wandb.Error, TimeoutError) as error:
                warn(
                    f"wandb is recording offline ({error}). "
                    f"Upload later with: wandb sync {shlex.quote(str(run.folder))}/wandb/offline-run-*"
                )
                wandb.teardown(exit_code=1)  # or the abandoned attempt would keep the run's id in use
                self.run = self._open(run, "offline")
        self.run.define_metric("*", step_metric="tokens")
        self.first_new_step = self.run.step
        for record in run.records if run.rewinds else ():
            self.log(record)

    def log(self, record: Metrics) -> None:
        if record["step"] >= self.first_new_step:
            self.run.log(record, step=int(record["step"]), commit=True)

    def finish(self, status: str) -> None:
        import wandb

        try:
            self.run.summary["status"] = status
            self.run.finish(exit_code=int(status in ("failed", "diverged")))
        finally:
            wandb.teardown()  # ends wandb's helper process: a forked worker runs no exit handlers

    def _connect(self, run: RunInfo) -> Any:
        import wandb

        wandb.setup(wandb.Settings(mode="online", silent=True))
        if not wandb.login(prompt=False, verify=False):
            raise wandb.Error("not logged in: run `wandb login` or set WANDB_API_KEY")
        online = self._open(run, "online")
        print(f"wandb: {online.url}", file=sys.stderr)
        return online

    def _open(self, run: RunInfo, mode: Any) -> Any:
        import wandb

        settings = wandb.Settings(
            init_timeout=self.timeout_seconds,
            finish_timeout=self.timeout_seconds,
            console="off",
            silent=True,
            symlink=False,  # the folder may be moved
            # The command line and a git remote may hold credentials.
            x_disable_meta=True,
            disable_git=True,
            save_code=False,
        )
        return wandb.init(
            project=self.project,
            entity=self.entity,
            tags=self.tags,
            mode=mode,
            id=f"{run.id}-{run.rewinds}" if run.rewinds else run.id,
            notes=f"Replaces the attempts at {run.id} that crashed." if run.rewinds else None,
            resume="allow" if mode == "online" else None,
            name=run.name,
            group=run.group,
            dir=run.folder,
            config=run.config,
            settings=settings,
        )

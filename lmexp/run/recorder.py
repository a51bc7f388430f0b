"""Where a run's records go: `metrics.jsonl`, the terminal and the trackers."""

from lmexp.contracts import Logger, Metrics, RunInfo
from lmexp.loggers import Guarded
from lmexp.loggers.terminal import Terminal
from lmexp.run.parts import Run
from lmexp.store import RunFolder
from lmexp.store.metrics import Records


class Recorder:
    """Every rank has one, and only the leader's does anything."""

    def __init__(self, run: Run, folder: RunFolder, leader: bool) -> None:
        self.folder, self.leader = folder, leader
        self.loggers: list[Logger] = [Terminal(run.steps), *map(Guarded, run.loggers.values())] if leader else []

    def start(self, last_logged_step: int) -> None:
        for logger in self.loggers:
            logger.start(self._run_info(last_logged_step))

    def log(self, record: Metrics) -> None:
        if self.leader:
            self.folder.append_metrics(record)
        for logger in self.loggers:
            logger.log(record)

    def finish(self, status: str) -> None:
        for logger in reversed(self.loggers):
            logger.finish(status)

    def _run_info(self, step: int) -> RunInfo:
        provenance, config = self.folder.provenance, self.folder.config
        return RunInfo(
            id=provenance["id"],
            name=config["run"]["name"],
            group=provenance["sweep"],
            folder=self.folder.path,
            config=config,
            step=step,
            rewinds=sum(attempt.get("rewound", False) for attempt in provenance["resumes"]),
            records=Records(self.folder.metrics_path, step),
        )

"""How far a run has come. A checkpoint's manifest holds it."""

from dataclasses import dataclass, field

from lmexp.contracts import Metrics


@dataclass
class Progress:
    step: int = 0
    rows: int = 0
    tokens: int = 0
    targets: int = 0
    bytes_sent: int = 0  # by rank 0
    skipped_steps: int = 0  # on purpose, or for a gradient that was not finite
    skipped_in_a_row: int = 0  # for the latter
    unlogged: Metrics = field(default_factory=dict)  # this step's record, while it waits for its evals

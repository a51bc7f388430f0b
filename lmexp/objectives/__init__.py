"""What training minimises. Importing this does not load torch."""

from lmexp.objectives.base import Objective
from lmexp.objectives.cross_entropy import CrossEntropy
from lmexp.objectives.distill import Distill
from lmexp.objectives.dpo import Dpo
from lmexp.objectives.grpo import Grpo
from lmexp.objectives.rewards import ExactAnswer, Pattern

__all__ = ["CrossEntropy", "Distill", "Dpo", "ExactAnswer", "Grpo", "Objective", "Pattern"]

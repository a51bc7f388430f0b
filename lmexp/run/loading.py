"""Open a command's MODEL, which is a run, a Hugging Face folder or a hub name, to use and not to train."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lmexp.config import Config, apply_overrides, compose
from lmexp.config.composition import quote
from lmexp.config.keys import key_of
from lmexp.contracts import Tokenizer
from lmexp.errors import UserError
from lmexp.run.evaluation import Evaluation
from lmexp.run.exports import own_model_of
from lmexp.run.own_code import runnable_config
from lmexp.run.start import find_start
from lmexp.store import RunFolder, find_checkpoint

if TYPE_CHECKING:
    from lmexp.models import LanguageModel

# In place of whatever the model was trained with, unless an override names the group.
OPTIONS = {"precision": "fp32", "parallel": "auto", "hw": "auto", "optimizer": "sgd", "sync": "none", "eval": "loss"}


def model_config(
    model: str, overrides: Sequence[str] = (), step: int | None = None, config_dirs: Sequence[str] = ()
) -> Config:
    """A config that starts from MODEL."""
    overridden = {key_of(each) for each in overrides}
    options = [f"{group}={option}" for group, option in OPTIONS.items() if group not in overridden]
    checkpoint = find_checkpoint(model, step)
    if checkpoint is None:
        if step is not None:
            raise UserError(f"--step needs a run, and {model} is not one.")
        if own := own_model_of(Path(model).expanduser(), config_dirs):
            config = compose(options, config_dirs)
            config |= {"model": own["model"], "quantize": own["quantize"], "init_from": model}
            return apply_overrides(config, [f"data.seq_len={own['seq_len']}", *overrides], config_dirs)
        return compose(["model=hf", f"model.name={quote(model)}", *options, *overrides], config_dirs)
    config = runnable_config(RunFolder(checkpoint.run_path), config_dirs, checkpoint.step)
    config |= {"init_from": str(checkpoint.path), "fork_from": None, "logger": {}}
    config["train"] |= {"micro_batch_size": None, "compile": False, "activation_checkpointing": False}
    return apply_overrides(config, ["tokenizer=auto", *options, *overrides], config_dirs)


def load_model(
    model: str, overrides: Sequence[str] = (), step: int | None = None, config_dirs: Sequence[str] = ()
) -> tuple[LanguageModel, Tokenizer]:
    """MODEL in this process, ready to generate."""
    run = Evaluation(model_config(model, ["eval=none", *overrides], step, config_dirs))
    run.hardware.require(1, compile=False)
    run.hardware.activate()
    from lmexp.models import materialise

    weight = find_start(run, None).initial_weight
    return materialise(run.model, weight, run.hardware.device, run.spec.precision.compute).eval(), run.tokenizer

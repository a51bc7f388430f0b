"""Write a run's checkpoints as a whole model, or as an adapter."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmexp.contracts import Weights
from lmexp.errors import UserError
from lmexp.run.companions import companions_of
from lmexp.run.evaluation import Evaluation
from lmexp.run.exports import write_own_model
from lmexp.run.parts import Run
from lmexp.run.sources import Source, base_path_of, whole_weights
from lmexp.store import RunFolder, find_checkpoint

if TYPE_CHECKING:
    from lmexp.models.hub.export import Exported


def write_model(
    run: Run, sources: list[Source], folder: RunFolder, out: Path, dtype: Any
) -> tuple[Exported, str | None]:
    """The mean of the sources. Also returns what the user should know of it."""
    from lmexp.models import export_model
    from lmexp.models.weights import MeanWeights

    weights: Weights = MeanWeights([whole for each in sources if (whole := whole_weights(run, each))])
    note = None
    if run.adapter:
        note = "The adapter is merged" + (
            "." if run.adapter.base == "auto" else f" into the {run.adapter.base} base's values."
        )
        run = Evaluation(copy.deepcopy(run.config) | {"adapter": None})
    if run.quantize:
        plain_weights, note = run.quantize.export(run.model, weights)
        if plain_weights is not None:
            run, weights = Evaluation(copy.deepcopy(run.config) | {"quantize": None}), plain_weights
    exported = export_model(run.model, weights, run.tokenizer, out, dtype, companions_of(run, folder))
    if not exported.self_contained:
        write_own_model(run, weights, out)
    return exported, note


def write_adapter(run: Run, source: Source, out: Path, dtype: Any) -> str | None:
    from lmexp.adapters.peft_format import write_peft
    from lmexp.models.hub.export import new_folder

    assert source.adapter
    path = base_path_of(run.config)
    if not (base := (path, None) if path else run.plain_model.pretrained_from):
        raise UserError("This adapter's base is random, so peft would have none to load: export without --adapter.")
    if run.config["run"]["model_overrides"]:
        _check_base_is_this_model(run)
    with new_folder(out):
        write_peft(out, run.plain_model, source.adapter, base, dtype)
        run.tokenizer.save(out)
    if path and find_checkpoint(path):
        return f"Its base is the checkpoint {path}: export that too, and give peft that model."
    if run.adapter.base != "auto":
        return f"It was trained on the base in {run.adapter.base}, so on the unrounded one it is another model."
    return None


def _check_base_is_this_model(run: Run) -> None:
    """peft builds the model from its base's config, and a run may have changed a key such as the rotary base."""
    config = copy.deepcopy(run.config)
    config["run"]["model_overrides"] = []
    try:
        Evaluation(config).frozen_weights["base"]()
    except UserError as error:
        raise UserError(
            f"This run's model is not its base's, so peft would compute another: export without --adapter. {error}"
        ) from None

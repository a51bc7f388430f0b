"""For `lmexp eval A B`: score several models on the same rows, and keep the metrics that compare."""

import copy
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from lmexp.compare.measurement import OF_THE_REFERENCE, PER_BYTE, REFERENCE, UnlikeError, check_alike, has_reference
from lmexp.compare.settings import START, identity
from lmexp.config import Config
from lmexp.config.components import build_part, locate
from lmexp.config.keys import AUTO, key_of
from lmexp.config.kinship import KIND, goes_on_from, kind_of, recorded_names
from lmexp.config.stored import checked_config
from lmexp.console import say, warn
from lmexp.contracts import IGNORED, Metrics, Tokenizer
from lmexp.data import Record
from lmexp.data.cache import digest
from lmexp.data.tokenizers.vocabulary import Vocabulary
from lmexp.errors import UserError
from lmexp.launch import jobs
from lmexp.launch.session import is_leader
from lmexp.objectives import Objective
from lmexp.run.evaluation import Evaluation, evaluation_config, lend
from lmexp.run.lineage import leak_into
from lmexp.store import RunFolder, find_checkpoint
from lmexp.store.folder import Step
from lmexp.store.kept import checksums_of_inputs
from lmexp.store.outputs import answers_files
from lmexp.user_code import targets_in

BYTES_TOLERANCE = 0.01
FILE_KEYS = {"data", "data.path", "data.val_path"}


class Way(NamedTuple):
    """How one model is scored."""

    config: Config
    fingerprints: dict[str, str]
    target_bytes: int


def evaluate_alike(models: Sequence[tuple[str, Step]], overrides: list[str], dirs: list[str]) -> dict[str, Any]:
    names, keys = [name for name, _ in models], set(map(key_of, overrides))
    found = [find_checkpoint(os.path.expanduser(name), step) for name, step in models]  # noqa: PTH111
    runs = [RunFolder(each.run_path) if each else None for each in found]
    last = max((index for index, run in enumerate(runs) if run), default=0)
    configs, ways = _like_the_last(models, runs, last, overrides, dirs), []
    for name, config, run in zip(names, configs, runs, strict=True):  # every refusal comes before the first score
        with Record(name, {}).named_in_errors():
            ways.append(_way_of(config, run))
    reads_ids = ways[0].target_bytes and "lmexp.data.Tokens" in targets_in(configs[0]["data"])
    if len({way.fingerprints["tokenizer"] for way in ways}) > 1 and reads_ids:
        raise UserError("These models have different tokenizers, so they cannot share token files: give data=text.")
    for name in [name for name, node in configs[0]["eval"].items() if node.get("window") == AUTO]:
        shortest = min(way.config["eval"][name]["window"] for way in ways)
        for config in (*configs, *(way.config for way in ways)):
            config["eval"][name]["window"] = shortest
    names_data = any(key.startswith("data") for key in keys)
    scores = [jobs.evaluate(config, names_data or at != last) for at, config in enumerate(configs)]
    if is_leader():
        _explain_gaps(names, scores)
        _drop_other_references(names, ways, scores, ways[last])
    left_out = _unlike(ways, scores) if is_leader() else []
    kept = [{key: value for key, value in each.items() if key not in left_out} for each in scores]
    return {"models": [{"model": a, "metrics": b} for a, b in zip(names, kept, strict=True)], "left_out": left_out}


def _like_the_last(
    models: Sequence[tuple[str, Step]], runs: list[RunFolder | None], last: int, overrides: list[str], dirs: list[str]
) -> list[Config]:
    """The last run's data and objective, as in `eval BASE TUNED`, in rows no longer than any run trained on."""

    def config_of(name: str, step: Step, lines: list[str], data_of: Config | None = None) -> Config:
        return evaluation_config(os.path.expanduser(name), lines, step, dirs, data_of)  # noqa: PTH111

    lender = config_of(*models[last], overrides)
    theirs = _objective_of(lender)
    kind = kind_of(lender["objective"])
    lends = "loss" in lender["eval"] and lender["model"].get("causal", True) and _scores_any_model(theirs)
    if any(runs) and "loss" in lender["eval"] and FILE_KEYS.isdisjoint(map(key_of, overrides)) and is_leader():
        say(f"Every model gets the validation data{' and the objective' * lends} of {models[last][0]}.")
    if files := answers_files(lender):
        raise UserError(f"Each model would replace {min(files)}: leave it out, or score one model at a time.")
    data, own = lender["data"], [run.config["data"] for run in runs if run]
    lengths = [each.get("seq_len") for each in own if each["_target_"] == data["_target_"]]
    is_fixed = "max_new_tokens" in lender["objective"] or {"data", "data.seq_len"} & {*map(key_of, overrides)}
    if {*map(type, lengths)} == {int} and not is_fixed:  # shorter rows would leave replies no room
        data["seq_len"] = min(lengths)
    lines = [each for each in overrides if not (lends and key_of(each).startswith("objective"))]
    configs = [config_of(*model, lines, lender) for model in models]
    for config, run in zip(configs, runs, strict=True) if lends else ():
        # As KTO's beside DPO's, a run's own objective may give these very scores, and only it has the reference.
        is_other = run and lines == overrides and kind not in recorded_names(run.config, run.provenance)
        has_own = is_other and getattr(_objective_of(config), "metric", None) == theirs.metric
        if config["model"].get("causal", True) and not has_own:
            lend(lender, config, "objective")
    for node in (node for config in configs for node in config["eval"].values() if "window" in node):
        node["window"] = node["window"] or AUTO  # null would be each model's own
    return configs


def _objective_of(config: Config) -> Any:
    """Its class. From here on, the user's code is this config's."""
    return locate(jobs.local_setup(config).config["objective"]["_target_"])


def _scores_any_model(objective: Any) -> bool:
    """One with parameters, as a reward model's layer, scores only the model that it has trained."""
    has_scores = getattr(objective, "validate", Objective.validate) is not Objective.validate
    return has_scores and not hasattr(objective, "named_parameters")


def _way_of(config: Config, folder: RunFolder | None) -> Way:
    setup = jobs.local_setup(config)
    run = Evaluation(setup.config, processes=setup.processes)
    resolved, target_bytes = copy.deepcopy(run.config), 0
    fingerprints = run.fingerprints | {"tokenizer": _fingerprint_for_text(run.tokenizer)}
    if "loss" in resolved["eval"]:
        rows = getattr(build_part(resolved, "eval.loss", dataset=run.dataset), "rows", ())
        if not len(run.dataset.validation) and len(resolved["eval"]) == 1:
            raise UserError("The data has no validation split: set data.val_path, or name another eval.")
        lengths = run.tokenizer.byte_lengths()
        target_bytes = sum(int(lengths.take(row.targets[row.targets != IGNORED], mode="clip").sum()) for row in rows)
    if folder and (leak := leak_into(run, folder, runs_its_code=True)):
        raise UserError(
            f"{leak}, which favours {folder.path.name}. Give data.val_path data that none of the models has seen, or "
            "score one model at a time."
        )
    fingerprints[KIND] = kind_of(resolved["objective"])
    if run.validator and run.dataset.kind in ("preference", "labelled"):
        fingerprints[START] = _reference_of(resolved, folder)
    return Way(resolved, fingerprints, target_bytes)


def _reference_of(config: Config, folder: RunFolder | None) -> str:
    """The weights that the objective began with. A model that it has not trained is its own reference."""
    from lmexp.weights.teacher import origin_of

    if folder and goes_on_from(config, folder):
        with suppress(UserError):  # its parent is gone, and so it is like no other
            config = config | origin_of(checked_config(folder), folder)
    model, checksums = config["model"], checksums_of_inputs(config).values()
    named = config["init_from"] or (model.get("pretrained") and [model["name"], model.get("revision")])
    return identity([[*checksums] or named or [model, config["seed"]], config["init_weights"]])


def _fingerprint_for_text(tokenizer: Tokenizer) -> str:
    """Chat tuning adds special tokens, and leaves the tokens of any text as they were."""
    if not isinstance(tokenizer, Vocabulary):
        return tokenizer.fingerprint
    pipeline = json.loads(tokenizer.backend.to_str())
    return digest(pipeline | {"added_tokens": [each for each in pipeline["added_tokens"] if not each["special"]]})


def _explain_gaps(names: list[str], scores: list[Metrics]) -> None:
    metrics = dict.fromkeys(key for each in scores for key in each)
    for name, own in zip(names, scores, strict=True):
        if lacking := [each for each in metrics if each not in own]:
            warn(
                f"{name} has no {', '.join(lacking)}, which only the objective that trained a model can give here. "
                "To score all by another, name its run last, or give objective=NAME and its data."
            )


def _drop_other_references(names: list[str], ways: list[Way], scores: list[Metrics], last: Way) -> None:
    """In `eval BASE SFT DPO` the last two still compare."""
    others = [at for at, way in enumerate(ways) if way.fingerprints.get(START) != last.fingerprints.get(START)]
    if has_reference(*last[:2]) and others and len(ways) - len(others) > 1:
        warn(f"No preference scores for {', '.join(names[at] for at in others)}, whose reference is other weights.")
        for at in others:
            scores[at] = {key: value for key, value in scores[at].items() if not key.startswith(OF_THE_REFERENCE)}


def _unlike(ways: list[Way], scores: list[Metrics]) -> list[str]:
    """The metrics that do not compare, by the rules of `lmexp compare`."""
    causes = {}
    for metric in dict.fromkeys(key for each in scores for key in each):
        try:
            check_alike({str(at): way[:2] for at, way in enumerate(ways) if metric in scores[at]}, metric, "")
        except UnlikeError as error:
            causes[metric] = error.differing
    if causes:
        differing = dict.fromkeys(each for keys in causes.values() for each in keys)
        warn(
            f"Left out {', '.join(causes)}: the models differ in {', '.join(differing)}, so those do not compare."
            + f" {PER_BYTE} compares tokenizers, if eval.loss.limit is null." * ("their tokenizer" in differing)
            + " For each run's gain over its own reference: lmexp eval RUN." * (REFERENCE in differing)
        )
    least, most = min(sizes := [way.target_bytes for way in ways]), max(sizes)
    if PER_BYTE in scores[0].keys() - causes.keys() and most - least > BYTES_TOLERANCE * most:
        warn(
            f"Left out {PER_BYTE}: the models' texts have {least:,} to {most:,} bytes, since data.val_fraction and "
            "data.seq_len count tokens. For the same text, give data.val_path, and rows that hold each example."
        )
        return [*causes, PER_BYTE]
    return list(causes)

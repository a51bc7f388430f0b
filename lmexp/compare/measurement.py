"""Values of a metric compare only if they were measured alike."""

from collections.abc import Iterable, Mapping

from lmexp.compare.settings import START, Settings, grouped, identity, moves_metrics, show
from lmexp.config import Config
from lmexp.config.keys import flatten
from lmexp.config.kinship import KIND, VALIDATES_ON
from lmexp.errors import UserError
from lmexp.store.kept import WEIGHTS_IN

LOSS, PER_BYTE = "val/loss", "val/bits_per_byte"
KTO_WEIGHTS = ("objective.desirable_weight", "objective.undesirable_weight")
OF_THE_OBJECTIVE = {  # the keys that set these metrics' scale
    "val/preference_loss": ("objective.beta", "objective.variant", "objective._target_", *KTO_WEIGHTS),
    "val/margin": ("objective.beta", "objective.variant"),
    "val/reward": ("objective.reward",),
    "train/z_loss": ("objective.z_loss",),
    "train/kl": ("objective.teacher", "objective.temperature", "objective.direction"),
}
OF_THE_REFERENCE = ("val/preference_", "val/margin", "train/rewards/", "train/loss", "train/perplexity")
WITH_REFERENCE = ("lmexp.objectives.Dpo", "lmexp.objectives.Kto")
WITHOUT_REFERENCE = ("simpo", "orpo")
REFERENCE, VALIDATION = "their reference (the starting weights)", "their validation data"
CHOOSES_TEXT = ("._target_", ".path", ".val_path", ".val_fraction", ".subset", "split", ".column")

Measured = Mapping[str, tuple[Config, Mapping[str, str]]]
"""Each run's config and fingerprints, by its name."""


class UnlikeError(UserError):
    """The runs are sound, and cannot be ranked."""

    differing: list[str]  # in what


def comparable(metric: str, tokenizers: Iterable[str | None]) -> str:
    """A loss is one for each token, so different tokenizers are judged by the byte."""
    return PER_BYTE if metric == LOSS and len(set(tokenizers)) > 1 else metric


def check_alike(runs: Measured, metric: str, advice: str, offers_eval: bool = False) -> None:
    one_tokenizer = len({fingerprints.get("tokenizer") for _, fingerprints in runs.values()}) == 1
    plain = metric.removeprefix("ema/")
    ways = {name: _way(*run, plain, one_tokenizer) for name, run in runs.items()}
    if plain.startswith(OF_THE_REFERENCE) and any(has_reference(*run) for run in runs.values()):
        recorded = set.intersection(*(set(fingerprints) for _, fingerprints in runs.values()))
        for name, (config, fingerprints) in runs.items():
            named = config.get("init_from") or config.get("model", {}).get("name")
            checksums = [fingerprints[key] for key in sorted(recorded) if key.startswith(WEIGHTS_IN)]
            ways[name][REFERENCE] = [fingerprints.get(START, named), checksums]
    keys = dict.fromkeys(key for way in ways.values() for key in way)
    if len({each.get(VALIDATES_ON) or each.get("validation") for _, each in runs.values()}) == 1:
        keys.pop(VALIDATION, None)  # as for a mix and the one source on which it validates
    if differing := [key for key in keys if len({identity(way.get(key)) for way in ways.values()}) > 1]:
        alike = grouped(ways, lambda name: identity([ways[name].get(key) for key in differing]))
        eval_helps = offers_eval and REFERENCE not in differing and not plain.startswith("train/")
        error = UnlikeError(
            f"These runs' values of {show(metric)} do not compare, since the runs differ in "
            f"{', '.join(map(show, differing))}. The runs on each line were measured alike:\n"
            + "".join(f"  {', '.join(map(show, names[:4]))}{', ...' * (len(names) > 4)}\n" for names in alike.values())
            + advice
            + " `lmexp eval RUN RUN ...` scores them alike." * eval_helps
            + f" {PER_BYTE} compares tokenizers, if eval.loss.limit is null." * ("their tokenizer" in differing)
        )
        error.differing = differing
        raise error


def has_reference(config: Config, fingerprints: Mapping[str, str]) -> bool:
    objective = config.get("objective") or {}
    is_kind = fingerprints.get(KIND) in WITH_REFERENCE  # a subclass need not have the key
    return (is_kind or "beta" in objective) and objective.get("variant") not in WITHOUT_REFERENCE


def _way(config: Config, fingerprints: Mapping[str, str], metric: str, one_tokenizer: bool) -> Settings:
    flat, (prefix, _, name) = flatten(config), metric.partition("/")
    keys = (f"eval.{'loss' if prefix == 'val' else prefix}.", *OF_THE_OBJECTIVE.get(metric, ()))
    way = {key: value for key, value in flat.items() if key.startswith(keys) and moves_metrics(key)}
    own = f"objective.{metric.removeprefix('val/').replace('/', '.')}."  # a named reward is logged without its weight
    way |= {key: value for key, value in flat.items() if key.startswith(own) and key != f"{own}weight"}
    if not (limited := way.get("eval.loss.limit")):
        way.pop("eval.loss.limit_alike", None)
    elif not way.get("eval.loss.limit_alike"):  # it counts rows
        way["data.seq_len"] = flat.get("data.seq_len")
    if prefix in ("train", "val"):
        way["model.causal"] = flat.get("model.causal", True)  # a loss of masked tokens is no loss of next ones
    if metric == PER_BYTE and not (one_tokenizer or limited):  # a fingerprint is of tokens, so go by the files' names
        of_data = [key for key in flat if key.startswith("data.") and ".transform." not in key]  # that only trains
        return way | {key: flat[key] for key in of_data if key.endswith(CHOOSES_TEXT) or ".val_transform." in key}
    if prefix == "val":
        way[VALIDATION] = fingerprints.get("validation")
    if metric in ("train/loss", "train/cross_entropy", "train/perplexity"):
        way |= {"their training data": fingerprints.get("train"), "objective._target_": flat.get("objective._target_")}
    if metric == "train/loss":  # any of these may add a term to it
        way |= {key: value for key, value in flat.items() if key.startswith("objective.") and moves_metrics(key)}
    if prefix == "val" or name in ("loss", "cross_entropy", "perplexity") or metric == "perplexity/value":
        way["their tokenizer"] = fingerprints.get("tokenizer")
    return way

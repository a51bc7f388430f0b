"""The fields by which a row or a message says whether to train on it."""

import re
from collections.abc import Collection
from typing import Any

from lmexp.data.io.record import Record

FLAGS = ("weight", "loss_weight", "loss_mask", "loss", "train", "training", "trainable", "label", "kto_tag", "masked")
TRUTH = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no"), False)
# A row's other columns are often metadata, such as `topic_label`, so fewer of their names are suspect.
MASK_COLUMN = re.compile(r"mask|(?<![a-z])(loss|weight|reject|train_?on)|^(labels|ignore|skip|exclude)$")
MASK_FIELD = re.compile(r"mask|label|loss|weight|reject|chosen|(?<![a-z])(train|learn|ignor|skip|exclud|supervis)")


def named(fields: dict[str, Any], ignored: Collection[str] = ()) -> dict[str, Any]:
    """Under lower-case names, without the nulls."""
    lowered = {name.strip().lower(): value for name, value in fields.items() if value is not None}
    return {name: value for name, value in lowered.items() if name not in ignored}


def filled(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}


def flags_of(record: Record, fields: dict[str, Any], suspect: re.Pattern[str]) -> dict[str, bool]:
    """Whether each flag among `fields` says to train. Any other name that is `suspect` is refused."""
    flags = {}
    for name, value in filled(fields).items():
        if name in FLAGS and (truth := TRUTH.get(str(value).strip().lower())) is not None:
            flags[name] = truth != (name == "masked")
        elif name in FLAGS:
            raise _unknown(record, name, f"must be 0 or 1, or false or true, not {value!r:.40}")
        elif suspect.search(name):
            raise _unknown(record, name, "looks like a loss mask or a label. Mark a reply to skip with `weight: 0`")
    return flags


def _unknown(record: Record, name: str, cause: str) -> Exception:
    return record.error(f"the field {name!r:.40} {cause}. To train regardless of it, list it in data.ignore_fields.")

"""The files that come with pretrained weights and should stay with them, such as sampling settings and a licence."""

import json
from typing import Any

from lmexp.contracts import Tokenizer
from lmexp.models.hub.repository import Repository, read_json

GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_SETTINGS = ("model_max_length", "padding_side", "truncation_side")  # for batches; they change no id
# Not the model card, which describes other weights, nor a tokenizer's files, since the run saves its own.
PATTERNS = ("*processor_config.json", "licen[cs]e*", "copying*", "notice*", "*use*policy*")
TOKEN_KEYS = ("_token_id", "suppress_tokens", "words_ids", "decoder_ids", "sequence_bias")

Companions = dict[str, bytes]


def read_companions(repository: Repository, same_tokenizer: bool = True) -> Companions:
    """Under another tokenizer, the token ids in the generation config would mean nothing."""
    files = {path.name: path.read_bytes() for path in repository.matching(PATTERNS)}
    settings: dict[str, Any] = {}
    if path := repository.find(GENERATION_CONFIG):
        settings = read_json(path)
    elif repository.find("config.json"):  # where transformers then looks
        settings = {key: value for key, value in repository.config().items() if key == "eos_token_id"}
    if not same_tokenizer:
        settings = {key: value for key, value in settings.items() if not key.endswith(TOKEN_KEYS)}
    if path := repository.find(TOKENIZER_CONFIG):
        kept = {key: value for key, value in read_json(path).items() if key in TOKENIZER_SETTINGS}
        files[TOKENIZER_CONFIG] = json.dumps(kept).encode()
    return files | {GENERATION_CONFIG: json.dumps(settings).encode()}


def tokenizer_settings(companions: Companions, trained_length: int | None) -> dict[str, Any]:
    """The source's, with a longer limit if the model has since been trained on longer rows."""
    settings = json.loads(companions.get(TOKENIZER_CONFIG, "{}"))
    if trained_length and (settings.get("model_max_length") or trained_length) < trained_length:
        settings["model_max_length"] = trained_length
    return settings


def generation_config(companions: Companions, tokenizer: Tokenizer) -> dict[str, Any]:
    """The source's settings. Generation stops at the run's stop tokens, and still at the source's."""
    source = json.loads(companions.get(GENERATION_CONFIG, "{}"))
    source.pop("_from_model_config", None)  # which lets config.json overrule it
    theirs = source.pop("eos_token_id", None)
    stops = [*tokenizer.stop_ids, *(theirs if isinstance(theirs, list) else [theirs])]
    stops = [token for token in dict.fromkeys(stops) if token is not None]
    starts = tokenizer.start_id, source.get("bos_token_id"), tokenizer.separator_id
    return source | {
        "bos_token_id": next((token for token in starts if token is not None), None),
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
    }

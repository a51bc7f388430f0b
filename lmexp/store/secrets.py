"""Keep credentials out of whatever is stored or sent to a tracker, and leave every other value as it is."""

import re
from collections.abc import Callable
from typing import Any

HIDDEN = "REDACTED"
HIDDEN_TOKEN = "REDACTED_TOKEN"  # of one that only its form gave away

# To a language model most tokens are text, so a name like `pause_token` does not make a secret by itself.
ISSUERS = r"(?:hf|hub|auth|access|api|bearer|refresh|session|secret|private|wandb|github|gitlab|slack|bot)"
SECRET_NAME = re.compile(
    rf"(?:[\w-]*[_-])?(?:{ISSUERS}[_-]?token|(?:api|access|secret|private)[_-]?key|secret|password|credentials?)",
    re.IGNORECASE,
)
GENERATED = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w.+=-]{16,}")
VOCABULARY_TOKEN = re.compile(r"\W.*\W|\W?", re.DOTALL)  # as in <pause> or [SEP]
ASSIGNMENT = re.compile(r"\b([\w-]{1,64})(=(?!['\"])|['\"]?\s*[=:]\s*(?=['\"]))((?:(?!\b[\w-]+=)[^\s,])+=*)")
URL_PARTS = [
    re.compile(r"(://)[^/\s]+(?=@)"),
    re.compile(r"(://[^\s?]*\?)[^\s'\"]+"),  # signed URLs name their secrets in too many ways to list
]
ISSUED_TOKEN = re.compile(r"\b(?:hf_|ghp_|github_pat_|wandb_v1_)(?=\w*[A-Z])\w{30,}")


def redact(value: Any) -> Any:
    """For records and messages, which nothing runs from."""
    return _map_settings(value, _redact_text)


def redact_config(value: Any) -> Any:
    """A path or a template is part of the experiment, whatever it spells."""

    def redact_setting(text: str) -> str:
        is_content = text.startswith("/") or "\n" in text or "{" in text
        return text if is_content and not ISSUED_TOKEN.search(text) else _redact_text(text)

    return _map_settings(value, redact_setting)


def is_hidden(key: str, value: Any) -> bool:
    """Whether a stored value lacks a secret that it once had, and does not merely spell the word."""
    if isinstance(value, list):
        return any(is_hidden(key, item) for item in value)
    if isinstance(value, dict):
        return any(is_hidden(str(name), item) for name, item in value.items())
    if not (isinstance(value, str) and HIDDEN in value):
        return False
    name = key.rpartition(".")[2]
    return HIDDEN_TOKEN in value or redact({name: value.replace(HIDDEN, "a1" * 10)}) == {name: value}


def _is_secret(name: str, value: str) -> bool:
    if value in ("", "...") or value.startswith("${"):  # which only says where to find it
        return False
    if SECRET_NAME.fullmatch(name):
        return True
    if name.lower() == "token":
        return not VOCABULARY_TOKEN.fullmatch(value)
    return name.lower().endswith(("_token", "-token")) and bool(GENERATED.fullmatch(value))


def _map_settings(value: Any, redact_text: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {
            key: HIDDEN if isinstance(item, str) and _is_secret(str(key), item) else _map_settings(item, redact_text)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_map_settings(item, redact_text) for item in value]
    return redact_text(value) if isinstance(value, str) else value


def _redact_text(text: str) -> str:
    def hide(found: re.Match[str]) -> str:
        return found[1] + found[2] + HIDDEN if _is_secret(found[1], found[3].strip("'\")")) else found[0]

    for pattern in URL_PARTS:
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    return ISSUED_TOKEN.sub(HIDDEN_TOKEN, ASSIGNMENT.sub(hide, text))

"""Keep credentials out of whatever is stored or sent to a tracker."""

import re
from typing import Any

HIDDEN = "REDACTED"
NAME = r"(?:[\w-]*[_-])?(?:token|api_?key|access_?key|secret|password|credentials?)"
SPECIAL_TOKEN = r"(?:bos|eos|pad|unk|sep|cls|mask|start|stop|end|per)_token"  # a tokenizer's, and no secret
SECRET_NAME = re.compile(rf"(?!.*{SPECIAL_TOKEN}){NAME}", re.IGNORECASE)
PATTERNS = [
    re.compile(r"(://)[^/\s]+(?=@)"),
    re.compile(r"(://[^\s?]*\?)[^\s'\"]+"),  # signed URLs name their secrets in too many ways to list
    re.compile(rf"(\b(?![\w-]*{SPECIAL_TOKEN}){NAME}(?:=|['\"]?\s*[=:]\s*(?=['\"])))[^\s,]+", re.IGNORECASE),
    re.compile(r"()\b(?:hf_|ghp_|github_pat_|wandb_v1_)\w{30,}"),
]


def redact(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: HIDDEN if isinstance(item, str) and SECRET_NAME.fullmatch(str(key)) else redact(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    if isinstance(value, str):
        for pattern in PATTERNS:
            value = pattern.sub(rf"\g<1>{HIDDEN}", value)
    return value

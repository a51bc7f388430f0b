"""Keep credentials out of whatever is stored or sent to a tracker, and leave every other value as it is."""

import ast
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

HIDDEN = "REDACTED"
HIDDEN_TOKEN = "REDACTED_TOKEN"  # of one that only its form gave away

# To a language model most tokens are text, so a name like `pause_token` does not make a secret by itself.
ISSUERS = r"(?:hf|hub|huggingface|wandb|openai|anthropic|aws|github|gitlab|slack|api|access|secret|private|auth)"
SECRET_NAME = re.compile(
    rf"(?:[\w-]*[_-])?(?:(?:{ISSUERS}|bearer|refresh|session|bot)[_-]?token|{ISSUERS}[_-]?key"
    r"|secret|passw(?:or)?d|passphrase|credentials?|authorization)",
    re.IGNORECASE,
)
GENERATED = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w.+=-]{16,}")
VOCABULARY_TOKEN = re.compile(r"\W.*\W|\W?", re.DOTALL)  # as in <pause> or [SEP]
ASSIGNMENT = re.compile(
    r"\b([\w-]{1,64})(=|['\"]?\s*[=:]\s*(?=['\"])|:\s*(?=[^{}]{0,200}\}))"  # the last is in an override's dictionary
    r"('[^'\n]*'|\"[^\"\n]*\"|(?:(?!\b[\w-]+=)[^\s,])+=*)"
)
URL_PARTS = [
    re.compile(r"(://)[^/\s]+(?=@)"),
    re.compile(r"(://[^\s?]*\?)[^\s'\"]+"),  # signed URLs name their secrets in too many ways to list
]
ISSUED_TOKEN = re.compile(
    r"\b(?:hf_|api_org_|gh[pousr]_|github_pat_|wandb_v1_|gsk_)(?=\w*[A-Z])\w{30,}"
    r"|\b(?:sk-|glpat-|xox[abprs]-|AIza)(?=[\w-]*?[A-Za-z0-9]{16})[\w-]{20,}"  # sk- is OpenAI's and Anthropic's
    r"|(?<=hooks\.slack\.com/)[\w/]{20,}|(?<=/api/webhooks/)\d+/[\w-]{20,}"  # a webhook's path is its password
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|\beyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{16,}"
    r"|(?<=Bearer )(?=[\w.-]*\d)[\w.+/=-]{16,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?=[\s\S]{0,100}?[\w+/]{20})[\s\S]*?(?:-----END [A-Z ]*-----|\Z)"
)

# Code is refused and not changed, so what marks a secret there is narrower: `secret = "apple"` may be a word game.
RANDOM = re.compile(r"(?=[a-zA-Z+/]*\d)(?=[\d+/]*[a-zA-Z])[a-zA-Z\d+/]{12,}")
PLACEHOLDER = re.compile(
    r"[A-Z_]+|\W*|[<\[$%/~].*|.*(?:\s|\{|\.\.\.|xxx|\*\*\*|://).*|(?i:none|empty|test|pass(?:word)?"
    r"|.*(?:your|dummy|fake|example|placeholder|changeme|not.?needed|unused|key$|token$|\.json$|\.pem$).*)",
    re.DOTALL,
)
QUOTED_ASSIGNMENT = re.compile(r"\b([\w-]{1,64})['\"]?\]?\s*=\s*(['\"])(.*?)\2")
URL_SECRET = re.compile(
    r"://[^/\s:@]*:([^/\s@'\"]+)@|://[^\s?]*\?(?:\S*&)?[\w-]*(?:token|key|sig|signature|password)=([\w%.+/-]{16,})",
    re.IGNORECASE,
)


def redact(value: Any) -> Any:
    """For records and messages, which nothing runs from."""
    return _map_settings(value, _redact_text)


def redact_config(value: Any) -> Any:
    """A path or a template is part of the experiment, whatever it spells."""

    def redact_setting(text: str) -> str:
        is_content = text.startswith("/") or "\n" in text or "{" in text
        return text if is_content and not any(_certain_secrets(text)) else _redact_text(text)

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


def lines_with_secrets(source: bytes) -> list[int]:
    """In a Python file, with its comments."""
    text = source.decode(errors="replace")
    lines = {text.count("\n", 0, found.start()) + 1 for found in _certain_secrets(text)}
    for number, line in enumerate(text.split("\n"), 1):  # also in a comment, or inside a string
        if any(_is_secret_literal(name, value) for name, _, value in QUOTED_ASSIGNMENT.findall(line)):
            lines.add(number)
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            for name, value in _named_values(node):
                for each in value.values if isinstance(value, ast.BoolOp) else [value]:
                    if _is_secret_literal(name, _text_of(each)):
                        lines.add(each.lineno)
    return sorted(lines)


def _certain_secrets(text: str) -> Iterator[re.Match[str]]:
    yield from ISSUED_TOKEN.finditer(text)
    yield from (found for found in URL_SECRET.finditer(text) if not PLACEHOLDER.fullmatch(found[1] or found[2]))


def _named_values(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
            yield from zip(map(_name_of, names), values, strict=False)
        case ast.Assign(targets=names, value=value):
            yield from ((_name_of(name), value) for name in names)
        case ast.AnnAssign(target=name, value=ast.expr() as value):
            yield _name_of(name), value
        case ast.keyword(arg=str(keyword), value=value):
            yield keyword, value
        case ast.Dict(keys=keys, values=values):
            yield from zip(map(_text_of, keys), values, strict=True)
        case ast.arguments():
            arguments = reversed([*node.posonlyargs, *node.args, *node.kwonlyargs])
            defaults = reversed([*node.defaults, *node.kw_defaults])
            yield from ((each.arg, default) for each, default in zip(arguments, defaults, strict=False) if default)
        case ast.Call(func=function) if _name_of(function) == "login":
            yield from (("token", each) for each in [*node.args, *(each.value for each in node.keywords)])
        case ast.Call(func=function, args=[key, value]) if _name_of(function).endswith(("get", "env", "setdefault")):
            yield _text_of(key), value


def _name_of(node: ast.expr) -> str:
    return _text_of(node.slice) if isinstance(node, ast.Subscript) else getattr(node, "id", getattr(node, "attr", ""))


def _text_of(node: ast.expr | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _is_secret_literal(name: str, value: str) -> bool:
    if PLACEHOLDER.fullmatch(value):
        return False
    if SECRET_NAME.fullmatch(name):
        return not (name.lower() == "secret" and (value.isalpha() or value.isdigit()))
    return bool(re.search(r"(?i)token$|^key$|^wandb$", name) and RANDOM.search(value))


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
        name, sign, value = found.groups()
        return name + sign + (HIDDEN if _is_secret(name, value.strip("'\")")) else ASSIGNMENT.sub(hide, value))

    for pattern in URL_PARTS:
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    return ISSUED_TOKEN.sub(HIDDEN_TOKEN, ASSIGNMENT.sub(hide, text))

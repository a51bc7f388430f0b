"""Write reference/keys.md and reference/commands.md: `python docs/generate_reference.py`.

A flag's meaning is its argparse help. The meaning of everything else is a comment in conf/:

    # The comment that opens a file says what the option is.
    rank: 16 # the comment beside a key is its meaning
    path: null                   a key with no comment means what it does in the last option before this that has one
    # key z_loss: the meaning of a key that only the constructor has, which also gives its default
    # unused: labels split       keys that the constructor inherits, and the option has no use for
"""

import importlib
import inspect
import json
import re
from argparse import Action, ArgumentParser
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import yaml

from lmexp.commands import COMMANDS
from lmexp.config.components import MARKS, locate
from lmexp.config.schema import INJECTED, LIST_GROUPS

DOCS = Path(__file__).parent
CONF = DOCS.parent / "conf"
NOTICE = "<!-- Written by docs/generate_reference.py. Edit {}, and run that script. -->"
DECODER = "model/family/llama"
FIRST = [  # in the order of the page; the others follow by name
    *(DECODER, "model/hf", "model/modern", "model/tiny"),
    *("data/text", "data/stdlib", "data/chat", "data/preference", "data/prompts", "data/larger_digit", "data/boxes"),
    *("objective/cross_entropy", "optimizer/muon", "optimizer/adamw", "optimizer/adamw_8bit", "schedule/wsd"),
    *("quantize/int8_mixed", "eval/loss", "eval/perplexity", "eval/hellaswag", "eval/piqa", "monitor/gradients"),
]
KEYS_OPENING = """\
Choose an option of a group with `group=option`, and set a key with `key=value`:

```text
lmexp model=llama_470m optimizer=adamw optimizer.lr=3e-4 train.steps=1000
```

Add `--cfg job` to print the config that results, including all that a preset or a recipe sets.
[Configuration](configuration.md) explains the syntax, and [Commands](commands.md) lists the flags."""
COMMANDS_OPENING = """\
Each command lists its flags with `--help`. Flags may stand anywhere among the overrides:

```text
lmexp eval runs/first --step best eval=piqa --json
```

[Keys](keys.md) lists all that an override can set."""
HYDRA_FLAGS = {  # of `lmexp train`, whose parser is Hydra's. None marks a flag that is of no use here
    "overrides": "changes to the config, as key=value or group=option. The word `train` may be left out",
    "--help": "list the commands, the groups with their options, and the keys",
    "--version": "print lmexp's version",
    "--multirun": "run a sweep: a job for each combination of the listed values, as in seed=0,1,2",
    "--config-dir": "a folder with your own YAML and Python files; may repeat",
    "--config-name": "start from this file in your --config-dir, in place of lmexp's config.yaml",
    "--cfg": "print the config and do not train: `job` is the run's part, and `hydra` is Hydra's own",
    "--resolve": "with --cfg, print the values of interpolations and formulas",
    "--package": "with --cfg, print only this part of the config, such as `model`",
    "--info": "print Hydra's account of how the config is composed",
    "--hydra-help": "print Hydra's own help",
    "--shell-completion": "print the script for Tab completion, given `install=bash` or `install=zsh`",
    **dict.fromkeys(["--run", "--config-path", "--experimental-rerun"]),
}


class UndescribedError(Exception):
    """A key, option or flag has no meaning written beside it."""


@dataclass
class Option:
    """A file in conf/. Its keys are relative to `prefix`."""

    name: str  # its path, without the suffix
    prefix: str = ""
    about: str = ""
    base: str = ""  # the option that it is a preset of
    defaults: dict[str, str] = field(default_factory=dict)
    meanings: dict[str, str] = field(default_factory=dict)
    arguments: set[str] = field(default_factory=set)  # the keys of the components that it names

    @property
    def choice(self) -> str:
        return "The built-in decoder" if self.name == DECODER else "`{}={}`".format(*self.name.rsplit("/", 1))


def read_option(file: Path) -> Option:
    name, text = file.relative_to(CONF).with_suffix("").as_posix(), file.read_text(encoding="utf-8")
    group, lines = name.partition("/")[0], text.splitlines()
    opening = re.match(r"(?:# @package.*\n)?# (?!@)(.*)", text)
    option = Option(name, f"{group}." * ("/" in name), opening[1] if opening else "")
    node = yaml.compose(text)
    if not node or "@package" in text:
        return option
    if group in LIST_GROUPS:
        option.prefix, node = f"{group}.{file.stem}.", node.value[0][1]
    elif name.count("/") == 2 and name != DECODER:
        option.prefix = f"{group}.{file.parent.name}."
    if isinstance(node, yaml.MappingNode):
        _read_keys(option, node, lines, "")
    for key in " ".join(re.findall(r"# unused: (.*)", text)).split():
        del option.defaults[key]
    option.meanings |= dict(re.findall(r"# key ([\w.]+): (.*)", text))
    if gone := option.meanings.keys() - option.defaults.keys():
        raise UndescribedError(f"conf/{name}.yaml describes keys that do not exist: {', '.join(sorted(gone))}")
    return option


def _read_keys(option: Option, node: yaml.MappingNode, lines: list[str], prefix: str) -> None:
    entries = {key.value: (key, value) for key, value in node.value}
    for name, (key, value) in entries.items():
        line, is_inline = lines[key.start_mark.line], value.end_mark.line == key.start_mark.line
        meaning = line[value.end_mark.column if is_inline else 0 :].partition(" # ")[2]
        if name == "defaults":
            option.base = str(value.value[0].value).partition("@")[0]
        elif isinstance(value, yaml.MappingNode) and not is_inline:
            _read_keys(option, value, lines, f"{prefix}{name}.")
        elif meaning or name not in MARKS:
            written = line[value.start_mark.column : value.end_mark.column]
            option.defaults[prefix + name] = _shown(written) if is_inline else "its own"
            option.meanings |= {prefix + name: meaning} if meaning else {}
    if "_target_" in entries and (target := entries["_target_"][1].value) != "auto":
        given = {*INJECTED[option.name.partition("/")[0]], "params"}
        for name, argument in inspect.signature(locate(target)).parameters.items():
            if name not in given and not (name == "config" and argument.default is argument.empty):
                option.arguments.add(prefix + name)
                if name not in entries and (prefix or not option.base):
                    default = "???" if argument.default is argument.empty else json.dumps(argument.default).strip('"')
                    option.defaults[prefix + name] = _shown(default)


def keys_page() -> str:
    top = read_option(CONF / "config.yaml")
    choices = re.findall(r"^  - (\w+): (\S+) # (.*)", (CONF / "config.yaml").read_text(encoding="utf-8"), re.MULTILINE)
    groups = {group: (default.strip("[]"), about) for group, default, about in choices}
    plain: dict[str, list[str]] = {}
    for key in top.defaults:
        if key not in groups and not key.startswith("hydra."):
            plain.setdefault(key.partition(".")[0] if "." in key else "general", []).append(key)
    if missing := {each.parent.name for each in CONF.glob("*/*.yaml")} - groups.keys():
        raise UndescribedError(f"Say in conf/config.yaml what these groups are: {', '.join(sorted(missing))}")
    sections = [*(each for each in plain if each not in groups), *groups]
    parts = ["# Keys", NOTICE.format("the comments in conf/"), _links(sections), KEYS_OPENING]
    for section in sections:
        parts.append(f"## {section}")
        if section in groups:
            default, about = groups[section]
            several = " Several options can be listed, in brackets." * (section in LIST_GROUPS)
            parts.append(_sentence(about) + f" The default is `{section}={default}`." * (default != "null") + several)
        parts += [_key_table(top, plain[section])] if section in plain else []
        parts += _group(section) if section in groups else []
    return "\n\n".join(parts) + "\n"


def _group(group: str) -> Iterator[str]:
    """A table of the presets and the options with no keys, and then a section for each other option."""
    options = sorted(
        (read_option(file) for file in sorted((CONF / group).rglob("*.yaml"))),
        key=lambda each: (FIRST.index(each.name) if each.name in FIRST else len(FIRST), each.name.count("/")),
    )
    inherited = {key for each in options if not each.base for key in each.defaults}
    described = {each.prefix + key for each in options for key in each.meanings}
    rows, sections = [], []
    for index, option in enumerate(options):
        if "/family/" in option.name and option.name != DECODER:
            continue
        if not option.about:
            raise UndescribedError(f"Begin conf/{option.name}.yaml with a comment that says what the option is.")
        keys = [*option.defaults]
        if option.base:
            if missing := {option.prefix + key for key in option.arguments - inherited} - described:
                raise UndescribedError(f"Describe {', '.join(sorted(missing))} in conf/{option.name}.yaml.")
            keys = [key for key in option.meanings if key not in inherited]
        if keys:
            sections += [f"### {option.choice}", option.about + _changes(option, keys)]
            sections += _keys_of(option, keys, [each for each in options[:index] if not each.base])
        else:
            rows.append([option.choice, option.about + _changes(option, keys)])
    yield from [_table(["Option", "What it is"], rows)] if rows else []
    yield from sections


def _changes(option: Option, new_keys: list[str]) -> str:
    """What a preset sets. A model sets too much to list."""
    group = option.name.partition("/")[0]
    if not option.base or group == "model":
        return ""
    values = [f"`{key}={value[1:]}" for key, value in option.defaults.items() if key not in new_keys]
    return f" It takes the keys of `{group}={option.base}`" + f", and sets {', '.join(values)}" * bool(values) + "."


def _keys_of(option: Option, keys: list[str], earlier: list[Option]) -> Iterator[str]:
    shared: dict[str, list[str]] = {}
    for key in (key for key in keys if key not in option.meanings):
        if not (home := next((each for each in reversed(earlier) if key in each.meanings), None)):
            raise UndescribedError(f"Describe {option.prefix}{key} in conf/{option.name}.yaml.")
        default = f" (default {option.defaults[key]})" * (option.defaults[key] != home.defaults[key])
        shared.setdefault(home.choice.replace("The", "the"), []).append(f"`{option.prefix}{key}`{default}")
    if own := [key for key in keys if key in option.meanings]:
        yield _key_table(option, own)
    yield from (f"As for {home}: {', '.join(names)}." for home, names in shared.items())


def _key_table(option: Option, keys: list[str]) -> str:
    if missing := [key for key in keys if key not in option.meanings]:
        raise UndescribedError(f"Describe {', '.join(missing)} in conf/{option.name}.yaml.")
    rows = ([f"`{option.prefix}{key}`", option.defaults[key], _sentence(option.meanings[key])] for key in keys)
    return _table(["Key", "Default", "Meaning"], rows)


def commands_page() -> str:
    parts = ["# Commands", NOTICE.format("the help strings in lmexp/commands/"), _links(COMMANDS, "lmexp-")]
    parts.append(COMMANDS_OPENING)
    for name in COMMANDS:
        module = importlib.import_module(f"lmexp.commands.{name}")
        # Each command builds its parser in `main`, so it is stopped as it starts to parse.
        stop = mock.patch.object(ArgumentParser, "parse_intermixed_args", autospec=True, side_effect=SystemExit)
        with stop as parse, suppress(SystemExit):
            module.main([])
        actions = sorted(parse.call_args.args[0]._actions, key=lambda each: bool(each.option_strings))
        usage = [_spelling(each) for each in actions if each.required or not each.option_strings]
        rows = ([f"`{_spelling(each)}`", _sentence(meaning)] for each in actions if (meaning := _meaning(name, each)))
        parts += [f"## lmexp {name}", str(module.__doc__), f"```text\nlmexp {name} {' '.join(usage)} [flags]\n```"]
        parts.append(_table(["Argument", "Meaning"], rows))
    return "\n\n".join(parts) + "\n"


def _meaning(command: str, action: Action) -> str | None:
    flag = max(action.option_strings, key=len, default=action.dest)
    if command == "train" and flag in HYDRA_FLAGS:
        return HYDRA_FLAGS[flag]
    if command == "train" or not action.help:
        raise UndescribedError(f"Give {flag} of lmexp {command} a help string.")
    choices = ", ".join(f"`{each}`" for each in action.choices or ())
    return None if flag == "--help" else action.help % vars(action) + f". One of {choices}" * bool(choices)


def _spelling(action: Action) -> str:
    if action.option_strings:
        plain = "N" if action.type in (int, float) else "VALUE"
        return ", ".join(action.option_strings) + f" {action.metavar or plain}" * (action.nargs != 0)
    value = str(action.metavar or action.dest)
    forms = {"*": f"[{value} ...]", "+": f"{value} ...", "?": f"[{value}]", 2: f"{value} {value}"}
    return forms.get(action.nargs or "", value)


def _links(names: Sequence[str], prefix: str = "") -> str:
    return " · ".join(f"[{name}](#{prefix}{name})" for name in names)


def _shown(default: str) -> str:
    return "required" if default == "???" else f"`{default}`"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in [header, *rows])
    return "\n".join([next(lines), "|" + "---|" * len(header), *lines])


PAGES = {DOCS / "reference" / "keys.md": keys_page, DOCS / "reference" / "commands.md": commands_page}

if __name__ == "__main__":
    for path, page in PAGES.items():
        path.write_text(page(), encoding="utf-8")

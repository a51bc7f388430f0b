"""An export that only the user's own code, or a quantization, can turn back into a model."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from lmexp.config import Config
from lmexp.errors import UserError
from lmexp.run.parts import Run
from lmexp.store.code import imported_sources, module_files, targets_in, write_copy
from lmexp.store.files import FORMAT_VERSION, check_format, read_yaml, to_yaml, write_atomically
from lmexp.store.migration import migrate
from lmexp.store.secrets import redact_config

SETTINGS = "lmexp.yaml"
CODE = "code"
BUILT_IN = ("lmexp.models.Decoder", *(f"lmexp.quantize.{name}" for name in ("BitNet", "Int8Mixed", "Int8Weights")))


def write_own_model(run: Run, folder: Path) -> None:
    nodes = {group: run.config[group] for group in ("model", "quantize")}
    write_copy(imported_sources(nodes | {"run": run.config["run"]}), folder / CODE)
    settings = {"format_version": FORMAT_VERSION, "seq_len": run.seq_len} | redact_config(nodes)
    write_atomically(folder / SETTINGS, to_yaml(settings))


def own_model_of(folder: Path, config_dirs: Sequence[str]) -> Config | None:
    """An export is data, so it may name only code in a folder that the user has given."""
    if not (folder / SETTINGS).is_file():
        return None
    settings = read_yaml(folder / SETTINGS, resolve=False)
    if not settings.keys() >= {"format_version", "seq_len", "model", "quantize"}:
        raise UserError(f"{folder / SETTINGS} is damaged: export the run again.")
    check_format(settings, folder)
    for target in set(targets_in(settings)).difference(BUILT_IN):
        files = module_files(target.rpartition(".")[0])
        if not any(Path(each, name).is_file() for each in config_dirs for name in files):
            raise UserError(
                f"{folder} is built by {target}, which is code. Give its folder as --config-dir or, if you trust "
                f"the export's copy, add --config-dir {shlex.quote(str(folder / CODE))}"
            )
    return migrate(settings)

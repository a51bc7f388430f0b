"""Write a run's model as a Hugging Face folder: safetensors, config and tokenizer."""

import copy
import shlex
from pathlib import Path

from lmexp.commands.common import add_json, add_overrides, parser, print_json, stdout_reserved
from lmexp.console import say
from lmexp.errors import UserError
from lmexp.run.companions import companions_of
from lmexp.run.evaluation import Evaluation
from lmexp.run.exports import CODE, write_own_model
from lmexp.run.loading import model_config
from lmexp.run.own_code import trained_code
from lmexp.store import RunFolder, find_checkpoint


def main(argv: list[str]) -> None:
    command = parser("export", __doc__)
    command.add_argument("run", metavar="RUN")
    command.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    command.add_argument("--step", type=int, help="of the run's checkpoint; the latest by default")
    command.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="by default as trained")
    add_json(command)
    add_overrides(command)
    args = command.parse_args(argv)
    checkpoint = find_checkpoint(args.run, args.step)
    if checkpoint is None:
        raise UserError(f"{args.run} is not a run folder: give the folder that training wrote.")
    with stdout_reserved():
        folder = RunFolder(checkpoint.run_path)
        config_dirs = args.config_dirs or trained_code(folder, checkpoint.step)
        config = model_config(str(checkpoint.path), ["eval=none", "hw=cpu", *args.overrides], None, config_dirs)
        run = Evaluation(copy.deepcopy(config))
        import torch

        from lmexp.models import export_model

        weights, note = checkpoint.tensors.under("model/"), None
        if run.quantize:
            plain_weights, note = run.quantize.export(run.model, weights)
            if plain_weights is not None:
                run, weights = Evaluation(config | {"quantize": None}), plain_weights
        dtype = args.dtype and getattr(torch, args.dtype)
        companions = companions_of(run, folder)
        exported = export_model(run.model, weights, run.tokenizer, args.out.expanduser(), dtype, companions)
        if not exported.self_contained:
            write_own_model(run, weights, args.out.expanduser())
    if args.json:
        print_json({"path": str(args.out), "step": checkpoint.step, "note": note} | exported._asdict())
        return
    how = how_to_load(args.out, *exported)
    say(f"Wrote step {checkpoint.step} to {args.out} {how}")
    if note:
        say(note)


def how_to_load(folder: Path, architecture: str | None, self_contained: bool) -> str:
    if architecture:
        return f"as a {architecture}, which plain transformers loads."
    out = shlex.quote(str(folder))
    code = f" --config-dir {shlex.quote(str(folder / CODE))}" if (folder.expanduser() / CODE).exists() else ""
    other = f"model=hf model.name={out}" if self_contained else f"this run's settings and init_from={out}"
    return (
        "in lmexp's own format, since transformers has no class for this model.\n"
        f"Load it with `lmexp generate {out}{code}` or {other}."
    )

"""Train a model, or sweep with -m."""

from argparse import ArgumentParser

from hydra._internal.utils import get_args_parser
from hydra.types import RunMode

from lmexp import launch
from lmexp.commands import COMMANDS
from lmexp.commands.ending import conclude
from lmexp.config.composition import Composer, choices_of, suggestion
from lmexp.config.keys import key_of
from lmexp.errors import UserError
from lmexp.run.opening import Origin


def main(argv: list[str]) -> None:
    own = ArgumentParser(add_help=False, allow_abbrev=False)  # Hydra's parser would keep only the last folder
    own.add_argument("--config-dir", "-cd", dest="config_dirs", action="append", default=[])
    given, rest = own.parse_known_args(argv)
    args = get_args_parser().parse_intermixed_args(rest)
    if args.overrides and (word := args.overrides[0]).isidentifier():
        raise UserError(f"lmexp has no command {word!r}.{suggestion(word, COMMANDS)}")
    if any(key_of(each) in ("hydra.run.dir", "hydra.sweep.dir") for each in args.overrides):
        raise UserError("lmexp chooses its own folders: set run.dir instead of Hydra's.")
    composer = Composer([*given.config_dirs, *filter(None, [args.config_dir])], args.config_name or "config")
    composed = composer.with_hydra(args.overrides, sweep=args.multirun or args.help)
    if args.help or args.hydra_help or args.cfg or args.info or args.shell_completion:
        composer.hand_to_hydra(args, task=lambda config: None)
    elif args.multirun or composed.hydra.mode == RunMode.MULTIRUN:
        from lmexp.commands.sweep import sweep

        sweep(args, composer, composed)
    else:
        origin = Origin(args.overrides, choices_of(composed.hydra))
        conclude(launch.train(composer.resolve(composed), origin))

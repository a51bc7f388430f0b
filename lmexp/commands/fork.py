"""Start a new run from a checkpoint, with any change: a cool-down, a new rate, other data."""

from lmexp import launch
from lmexp.commands.common import add_overrides, inherited, parser
from lmexp.commands.ending import conclude
from lmexp.config.keys import key_of
from lmexp.run.opening import derived_origin
from lmexp.store import RunFolder


def main(argv: list[str]) -> None:
    command = parser("fork", __doc__)
    command.add_argument("run", metavar="RUN")
    command.add_argument("--step", type=int, help="of the checkpoint; the latest by default")
    add_overrides(command)
    args = command.parse_args(argv)
    parent = RunFolder(args.run)
    checkpoint = parent.checkpoint(args.step)
    frozen = parent.config | {"fork_from": str(checkpoint.path.absolute()), "init_from": None}
    config = inherited(frozen, args.overrides, args.config_dirs, run_dir=None)
    keeps_tokenizer = not any(key_of(each).startswith("tokenizer") for each in args.overrides)
    tokenizer = parent.tokenizer_path.absolute() if keeps_tokenizer else None
    record = {"id": parent.provenance["id"], "path": str(parent.path.absolute()), "step": checkpoint.step}
    conclude(launch.train(config, derived_origin(parent, args.overrides, record), saved_tokenizer=tokenizer))

"""Start a new run from a checkpoint, with any change: a cool-down, a new rate, other data."""

from lmexp import launch
from lmexp.commands.common import add_overrides, parser
from lmexp.commands.ending import conclude
from lmexp.commands.inheriting import inherited_config, inherited_tokenizer
from lmexp.run.opening import derived_origin
from lmexp.run.own_code import runnable_config
from lmexp.store import RunFolder


def main(argv: list[str]) -> None:
    command = parser("fork", __doc__)
    command.add_argument("run", metavar="RUN")
    command.add_argument("--step", type=int, help="of the run's checkpoint; the latest by default")
    add_overrides(command)
    args = command.parse_args(argv)
    parent = RunFolder(args.run)
    checkpoint = parent.checkpoint(args.step)
    frozen = runnable_config(parent, args.config_dirs, checkpoint.step)
    frozen |= {"fork_from": str(checkpoint.path.absolute()), "init_from": None}
    config = inherited_config(frozen, args.overrides, args.config_dirs, run_dir=None)
    lineage = {"id": parent.provenance["id"], "path": str(parent.path.absolute()), "step": checkpoint.step}
    origin = derived_origin(parent, args.overrides, lineage)
    conclude(launch.train(config, origin, saved_tokenizer=inherited_tokenizer(parent, args.overrides)))

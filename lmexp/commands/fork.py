"""Start a new run from a checkpoint, with any change: a cooldown, a new rate, other data."""

from lmexp import api
from lmexp.commands.common import RUN, add_overrides, add_step, parser
from lmexp.commands.ending import conclude


def main(argv: list[str]) -> None:
    command = parser("fork", __doc__)
    command.add_argument("run", metavar="RUN", help=RUN)
    add_step(command)
    add_overrides(command)
    args = command.parse_args(argv)
    conclude(api.fork(args.run, *args.overrides, step=args.step, config_dir=args.config_dirs))

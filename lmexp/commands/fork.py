"""Start a new run from a checkpoint, with any change: a cool-down, a new rate, other data."""

from lmexp import api
from lmexp.commands.common import add_overrides, parser
from lmexp.commands.ending import conclude


def main(argv: list[str]) -> None:
    command = parser("fork", __doc__)
    command.add_argument("run", metavar="RUN")
    command.add_argument("--step", type=int, help="of the run's checkpoint; the latest by default")
    add_overrides(command)
    args = command.parse_args(argv)
    conclude(api.fork(args.run, *args.overrides, step=args.step, config_dir=args.config_dirs))

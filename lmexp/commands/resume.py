"""Continue a run from its folder alone."""

from lmexp import api
from lmexp.commands.common import RUN, add_overrides, parser
from lmexp.commands.ending import conclude


def main(argv: list[str]) -> None:
    command = parser("resume", __doc__)
    command.add_argument("run", metavar="RUN", help=RUN)
    add_overrides(command)
    args = command.parse_args(argv)
    conclude(api.resume(args.run, *args.overrides, config_dir=args.config_dirs))

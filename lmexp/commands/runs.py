"""List the runs in or below a folder: status, step, last metric, and the settings in which they differ."""

from lmexp.commands.common import add_json, parser, print_json
from lmexp.compare.listing import list_runs, print_runs


def main(argv: list[str]) -> None:
    command = parser("runs", __doc__)
    command.add_argument("folder", metavar="DIR", nargs="?", default="runs", help="default: runs")
    command.add_argument("--metric", help="by default each run's run.metric, or else its train/loss")
    add_json(command)
    args = command.parse_args(argv)
    runs = list_runs(args.folder, args.metric)
    if args.json:
        print_json({"runs": runs})
    else:
        print_runs(runs)

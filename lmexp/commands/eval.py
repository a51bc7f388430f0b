"""Score a run, a Hugging Face folder or a hub model."""

from lmexp import api
from lmexp.commands.common import add_json, add_overrides, add_step, add_weights, parser, print_json, stdout_reserved
from lmexp.console import say
from lmexp.launch.session import is_leader


def main(argv: list[str]) -> None:
    command = parser("eval", __doc__)
    command.add_argument("model", metavar="MODEL")
    add_overrides(command)
    add_step(command)
    add_weights(command)
    add_json(command)
    args = command.parse_args(argv)

    with stdout_reserved():
        metrics = api.evaluate(
            args.model, *args.overrides, step=args.step, config_dir=args.config_dirs, weights=args.weights
        )
    if is_leader() and args.json:
        print_json(metrics)
    elif is_leader():
        for name, value in metrics.items():
            say(f"{name:<{max(map(len, metrics))}}  {value:{',' if isinstance(value, int) else '.4f'}}")

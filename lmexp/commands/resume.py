"""Continue a run from its folder alone."""

from lmexp import launch
from lmexp.commands.common import add_overrides, parser
from lmexp.commands.ending import conclude
from lmexp.commands.inheriting import inherited_config, inherited_tokenizer
from lmexp.config.keys import key_of
from lmexp.errors import UserError
from lmexp.run.opening import Origin
from lmexp.run.own_code import runnable_config
from lmexp.store import RunFolder


def main(argv: list[str]) -> None:
    command = parser("resume", __doc__)
    command.add_argument("run", metavar="RUN")
    add_overrides(command)
    args = command.parse_args(argv)
    folder = RunFolder(args.run)
    if "run.dir" in map(key_of, args.overrides):
        raise UserError("A run resumes in its own folder: move the folder, or use `lmexp fork`.")
    config = inherited_config(
        runnable_config(folder, args.config_dirs), args.overrides, args.config_dirs, run_dir=args.run
    )
    conclude(launch.train(config, Origin(args.overrides), saved_tokenizer=inherited_tokenizer(folder, args.overrides)))

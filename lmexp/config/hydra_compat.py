"""The only module that imports Hydra, whose public interface cannot compose without taking over the process."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple, cast

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, IntervalSweep, Override, OverrideType, RangeSweep
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigSource
from hydra.types import HydraContext, RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer

from lmexp.config.formulas import calculate

__all__ = ["ChoiceSweep", "HydraConfig", "HydraException", "IntervalSweep", "MissingConfigException", "RangeSweep"]


class ConfigFile(NamedTuple):
    """A recipe, or any file of the user's."""

    is_built_in: bool
    content: dict[str, Any]


@contextmanager
def isolated(composed: DictConfig | None = None) -> Iterator[None]:
    """Set aside the global state of a caller's own Hydra application. `${hydra:...}` then reads `composed`."""
    Plugins.instance()  # they register themselves only once, so that has to last
    instances, resolvers, read_header = Singleton._instances, BaseContainer._resolvers, ConfigSource._get_header_dict
    try:
        per_application = (HydraConfig, JobRuntime, VersionBase)
        Singleton._instances = {kind: each for kind, each in instances.items() if kind not in per_application}
        BaseContainer._resolvers = dict(resolvers)
        # Hydra takes a byte order mark or `---` for a file's contents, and misses the `# @package` line after it.
        ConfigSource._get_header_dict = lambda text: read_header(text.removeprefix("\ufeff").removeprefix("---"))  # type: ignore[method-assign, assignment]
        setup_globals()
        OmegaConf.register_new_resolver("calc", calculate, replace=True)
        if composed is not None:
            HydraConfig.instance().set_config(composed)
        yield
    finally:
        Singleton._instances, BaseContainer._resolvers = instances, resolvers
        ConfigSource._get_header_dict = staticmethod(read_header)  # type: ignore[method-assign]


@lru_cache(1024)  # a command reads each override several times, and Hydra's parser is slow
def parse_override(override: str) -> Override:
    with isolated():
        return OverridesParser.create().parse_overrides([override])[0]


def grid_of(overrides: list[Override]) -> list[list[str]]:
    return BasicSweeper.split_arguments(overrides, None)[0]


class Loader(ConfigLoaderImpl):
    """Hydra's flags, sweepers and launchers compose through it too, so that all of them get the same config."""

    def __init__(self, config_dirs: Sequence[str], config_name: str) -> None:
        self.config_name, self.sweep_configs = config_name, dict[tuple[str, ...], DictConfig]()
        search_path = create_config_search_path("pkg://lmexp.conf")
        for folder in config_dirs:
            search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
        super().__init__(search_path)

    def adjust(self, composed: DictConfig, overrides: list[Override], files: list[ConfigFile]) -> None:
        """Change the config of a single job, once it is composed from `files`."""

    def options_chosen_by(self, overrides: list[str]) -> dict[str, Any]:
        return self.compute_defaults_list(self.config_name, overrides, RunMode.MULTIRUN).overrides.override_choices

    def get_group_options(self, group_name: str, *args: Any, **options: Any) -> list[str]:
        """--help asks this of every group, and Hydra would copy all its sources each time."""
        if len(args) < 2 and not options.keys() & {"config_name", "overrides"}:
            return self.repository.get_group_options(group_name, *args, **options)
        return super().get_group_options(group_name, *args, **options)

    def show(self, args: Namespace) -> None:
        """Serve --help, --hydra-help, --cfg or --info."""
        with isolated():
            app = Hydra("lmexp", self)
            if args.help or args.hydra_help:
                (app.app_help if args.help else app.hydra_help)(self.config_name, get_args_parser(), args)
            elif args.cfg:
                app.show_cfg(self.config_name, args.overrides, args.cfg, args.package, args.resolve)
            else:
                app.show_info(args.info, self.config_name, args.overrides)

    def multirun(self, task: Callable[[DictConfig], Any], overrides: list[str]) -> None:
        with isolated():
            Hydra("lmexp", self).multirun(self.config_name, task, [*overrides, "hydra.mode=MULTIRUN"])

    def launch(self, task: Callable[[DictConfig], Any], overrides: list[str], jobs: list[list[str]]) -> list[Any]:
        """Run any list of jobs through the launcher that `overrides` choose, where `multirun` takes only a grid."""
        with isolated():
            app, typed = Hydra("lmexp", self), (*overrides, "hydra.mode=MULTIRUN")
            if typed not in self.sweep_configs:  # composing takes as long as a short job
                self.sweep_configs[typed] = app.compose_config(self.config_name, list(typed), RunMode.MULTIRUN)
            config = self.sweep_configs[typed]
            launcher = Plugins.instance().instantiate_launcher(HydraContext(self, Callbacks(config)), task, config)
            # Reading a value raises what its job did.
            return [result.return_value for result in launcher.launch(jobs, initial_job_idx=0)]

    def load_as_written(self, config_name: Any, overrides: list[str], run_mode: RunMode, **flags: bool) -> DictConfig:
        self.files: list[ConfigFile] = []
        return super().load_configuration(config_name, overrides, run_mode, **flags)

    def load_configuration(self, config_name: Any, overrides: list[str], run_mode: RunMode, **flags: bool) -> Any:  # type: ignore[override]
        with isolated():
            composed = self.load_as_written(config_name, overrides, run_mode, **flags)
            if run_mode is RunMode.RUN:
                self.adjust(composed, [parse_override(each) for each in overrides], self.files)
        return composed

    def _parse_overrides_and_create_caching_repo(self, config_name: str | None, overrides: list[str]) -> Any:
        """A key that no YAML lists needs no `+`: it is checked later, against what its component takes."""
        parsed, repo = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        for each in parsed:
            sets_key = isinstance(each.value(), dict) or not repo.group_exists(each.key_or_group)
            if sets_key and each.type is OverrideType.CHANGE and not each.is_hydra_override():
                each.type = OverrideType.FORCE_ADD
        return parsed, repo

    def _load_single_config(self, default: Any, repo: Any) -> Any:
        """Hydra would hold a file against any class of the same name, such as "config", in a caller's ConfigStore."""
        repo.load_config(default.config_path).is_schema_source = True
        loaded, path = super()._load_single_config(default, repo), default.config_path
        is_built_in = loaded.provider == "main"
        if not path.startswith("hydra/") and (path.startswith("experiment/") or not is_built_in):
            self.files.append(ConfigFile(is_built_in, cast(dict, OmegaConf.to_container(loaded.config))))
        return loaded

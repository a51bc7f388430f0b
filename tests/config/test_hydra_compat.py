"""When a new Hydra fails these, lmexp/config/hydra_compat.py is the file to bring up to date."""

import inspect
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

import hydra
import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.plugins.config_source import ConfigSource
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

from lmexp.config import apply_overrides, compose
from lmexp.errors import UserError
from tests.harness import ROOT

RELIED_ON = [
    (ConfigLoaderImpl.load_configuration, "self config_name overrides run_mode from_shell validate_sweep_overrides"),
    (ConfigLoaderImpl.compute_defaults_list, "self config_name overrides run_mode"),
    (ConfigLoaderImpl._parse_overrides_and_create_caching_repo, "self config_name overrides"),
    (ConfigLoaderImpl._load_single_config, "self default repo"),
    (ConfigSource._get_header_dict, "config_text"),
    (Hydra.__init__, "self task_name config_loader"),
    (Hydra.multirun, "self config_name task_function overrides with_log_configuration"),
    (Hydra.show_cfg, "self config_name overrides cfg_type package resolve"),
]


@pytest.mark.parametrize(("method", "parameters"), RELIED_ON)
def test_hydras_private_methods_are_as_we_know_them(method, parameters):
    assert list(inspect.signature(method).parameters) == parameters.split(), f"Hydra {hydra.__version__} changed it"


def test_importing_and_composing_leave_a_fresh_hydra_alone():
    script = """
from hydra.core.hydra_config import HydraConfig
from hydra.plugins.config_source import ConfigSource
from omegaconf import OmegaConf
import hydra.version

def state():
    return ConfigSource._get_header_dict, HydraConfig.initialized(), OmegaConf.has_resolver("now"), hydra.version.getbase()

before = state()
import lmexp.commands.train, lmexp.config
lmexp.config.compose(["run.name=${now:%Y}"])
assert state() == before, (state(), before)
"""  # noqa: E501
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@dataclass
class Theirs:
    rate: float = 0.5


@pytest.fixture
def own_application(monkeypatch):
    """With a schema under the name of lmexp's main file, as Hydra's tutorial has it."""
    compose()
    monkeypatch.setattr(Singleton, "_instances", dict(Singleton._instances))
    Singleton._instances.pop(GlobalHydra, None)  # an application changes it in place
    monkeypatch.setattr(BaseContainer, "_resolvers", dict(BaseContainer._resolvers))
    monkeypatch.setattr(ConfigStore.instance(), "repo", dict(ConfigStore.instance().repo))
    ConfigStore.instance().store("config", Theirs)


def use_lmexp():
    def state():
        singletons = {kind: dict(vars(instance)) for kind, instance in Singleton._instances.items()}
        return repr(singletons), dict(BaseContainer._resolvers), ConfigSource._get_header_dict

    OmegaConf.register_new_resolver("now", lambda pattern: "theirs", replace=True)
    OmegaConf.register_new_resolver("double", lambda number: 2 * number)
    before = state()
    config = compose(["run.name=${hydra:job.name}", "seed=${double:4}"])
    assert (config["run"]["name"], config["seed"]) == ("lmexp", 8)
    assert apply_overrides(config, ["optimizer=sgd", "run.name=${now:at %%}"])["run"]["name"] == "at %"
    with suppress(UserError):
        compose(["optimizer=missing"])
    assert state() == before


def test_inside_an_initialize_block(own_application):
    with hydra.initialize(version_base=None):
        use_lmexp()
        assert hydra.compose("config", ["rate=0.25"]) == {"rate": 0.25}


def test_inside_a_main_function(own_application, tmp_path, monkeypatch):
    seen = []

    @hydra.main(config_path=str(tmp_path), config_name="config", version_base=None)
    def main(config):
        use_lmexp()
        seen.extend([HydraConfig.get().job.name, GlobalHydra.instance().is_initialized(), config.rate])

    quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    monkeypatch.setattr(sys, "argv", ["app", "hydra.job.name=theirs", f"hydra.run.dir='{tmp_path}'", *quiet])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    main()
    assert seen == ["theirs", True, 0.5]

import importlib
import os
import re
import subprocess
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

import sol
from cluster import Machine, Redis
from harness import Site
from software_gpus import software_drivers
from sol._core import log
from workstation import Workstation, install


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda", "emulated"],
        default="cpu",
        help="where the drop_in tests have their models; emulated is the test driver, which must be preloaded",
    )
    parser.addoption("--libraries", choices=["auto", "always", "never"], default="auto", help="as in sol.config")
    parser.addoption("--verify", action="store_true", help="turns verification on, to find its false alarms")


def pytest_configure(config):
    """With --device, every tensor that a test or its module makes is on the GPU."""
    if config.getoption("device") == "emulated":
        importlib.import_module("fake_cuda")
    if config.getoption("device") != "cpu":
        torch.backends.cudnn.allow_tf32 = False  # The tolerances are those of float32.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Its successor, set_default_device, is a mode under which SOL leaves calls to PyTorch.
            torch.set_default_tensor_type(torch.cuda.FloatTensor)


def pytest_ignore_collect(collection_path, config):
    """Importing a file takes seconds, and maybe a framework that is absent. So one with no wanted test is passed by."""
    if not collection_path.match("test_*.py"):
        return None
    wanted, source = config.getoption("markexpr"), collection_path.read_text()
    declared = "".join(re.findall(r"^pytestmark = .*", source, re.M))
    marks = set(re.findall(r"mark\.(\w+)", declared))
    too_slow = "not slow" in wanted and not marks.isdisjoint({"slow", "full"})
    kinds = [kind for kind in ("alone", "daemon", "drop_in") if wanted.startswith(f"{kind} and ")]
    of_another_kind = any(f"mark.{kind}" not in source for kind in kinds)
    return True if too_slow or of_another_kind else None


def pytest_collection_modifyitems(config, items):
    unfit = {"cpu": ["gpu_only"], "cuda": ["cpu_only"], "emulated": ["cpu_only", "not_emulated"]}[
        config.getoption("device")
    ]
    left_out = {item for item in items if any(map(item.get_closest_marker, unfit))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="module", autouse=True)
def own_daemon(tmp_path_factory, pytestconfig):
    """One for each file, so that no test depends on which other files its process has run."""
    with pytest.MonkeyPatch.context() as patch:
        drivers = pytestconfig.getoption("device") != "cpu"
        for name in [name for name in os.environ if name.startswith("SOL_")]:
            if not (drivers and name.endswith("_LIBRARY")):
                patch.delenv(name)
        for name, value in software_drivers().items():
            patch.setenv(name, value)
        patch.setenv("SOL_CWD", str(tmp_path_factory.mktemp("store")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("settings")))
        yield
        subprocess.run(["solctl", "stop"], capture_output=True, check=True)


@pytest.fixture(autouse=True)
def settings(pytestconfig):
    """No fallback, and no verification, which would turn a wrong kernel into a fallback."""
    before = dict(sol.config)
    sol.config["strict"], sol.config["verify"], sol.config["autotuning"] = True, pytestconfig.getoption("verify"), False
    # On a processor with AMX, the default would keep bfloat16 products from SOL's own kernels.
    is_default = (pytestconfig.getoption("libraries"), pytestconfig.getoption("device")) == ("auto", "cpu")
    sol.config["libraries"] = "never" if is_default else pytestconfig.getoption("libraries")
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    for key, value in before.items():
        sol.config[key] = value
    sol.device.set("cpu")


@pytest.fixture(autouse=True)
def torch_device(settings, pytestconfig):
    """PyTorch's name for the one that --device has chosen."""
    kind = pytestconfig.getoption("device")
    if kind == "cpu":
        return "cpu"
    if kind == "emulated":
        sol.device.set("nvidia", options="emulated")
    return "cuda"


@pytest.fixture
def lenient():
    sol.config["strict"] = False


@pytest.fixture
def defaults(settings):
    sol.config["strict"], sol.config["verify"], sol.config["autotuning"] = False, True, True


@pytest.fixture(params=["strict", "defaults"])
def both_settings(request, settings, monkeypatch):
    """The test runs again as a user has it. Verification must then find no fault, which a fallback would hide."""
    if request.param == "defaults":
        sol.config["strict"], sol.config["verify"] = False, True
    warn, warned = log.warn, []
    monkeypatch.setattr(log, "warn", lambda text: (warned.append(text), warn(text)))
    yield
    assert not [text for text in warned if "differs from" in text]


@pytest.fixture
def gradients(settings):
    with torch.enable_grad():
        yield


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path / "a store's folder, café")
    yield site
    site.solctl("stop")


@pytest.fixture(scope="session")
def installation():
    with tempfile.TemporaryDirectory() as folder:
        install(Path(folder))
        yield Path(folder)


@pytest.fixture
def faulty(site, installation):
    site.env["SOL_PLUGIN_PATH"] = str(installation / "test-plugins")
    return site


@pytest.fixture
def station(installation):
    """Not yet started."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        station = Workstation(Path(folder), installation)
        yield station
        station.kill()


@pytest.fixture
def redis():
    """Not yet started."""
    with tempfile.TemporaryDirectory() as folder:  # Short enough for a socket.
        server = Redis(Path(folder))
        yield server
        server.kill()


@pytest.fixture
def machines(tmp_path, redis):
    """Makes some that trust each other."""
    made = []

    def make(count, **settings):
        new = [Machine(tmp_path / f"machine {len(made) + number}", redis) for number in range(count)]
        made.extend(new)
        return [machine.join(made, **settings) for machine in new]

    yield make
    for machine in made:
        machine.solctl("stop")

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

import sol
from cluster import Machine, Redis
from gpus import software_drivers
from support import Site
from workstation import Workstation, install


@pytest.fixture(scope="session", autouse=True)
def session_daemon(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SOL_")]:
            patch.delenv(name)
        for name, value in software_drivers().items():
            patch.setenv(name, value)
        patch.setenv("SOL_CWD", str(tmp_path_factory.mktemp("store")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("settings")))
        yield
        subprocess.run(["solctl", "stop"], capture_output=True, check=True)


@pytest.fixture(autouse=True)
def settings():
    """No fallback, and no verification, which would turn a wrong kernel into a fallback."""
    before = dict(sol.config)
    sol.config["strict"], sol.config["verify"], sol.config["autotuning"] = True, False, False
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    for key, value in before.items():
        sol.config[key] = value
    sol.device.set("cpu")


@pytest.fixture
def lenient():
    sol.config["strict"] = False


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

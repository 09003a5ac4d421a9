import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.brokers import MOSQUITTO, NATS, Mosquitto, Nats
from tests.support.fleets import Commands
from tests.support.programs import require

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(os.environ.get("POCKETFED_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"needs the real datasets in {folder} (or set POCKETFED_TEST_DATA)")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps devices' default state and downloads out of the user's own folders."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in "XDG_STATE_HOME", "XDG_CACHE_HOME":
            patch.setenv(variable, str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture
def needs_mosquitto():
    require(MOSQUITTO, "Mosquitto")


@pytest.fixture
def mosquitto(needs_mosquitto, tmp_path):
    with Mosquitto.open_to_all(tmp_path) as broker:
        yield broker


@pytest.fixture
def nats(tmp_path):
    require(NATS, "nats-server")
    with Nats.open_to_all(tmp_path) as broker:
        yield broker


@pytest.fixture
def commands(tmp_path):
    with Commands(tmp_path) as runner:
        yield runner

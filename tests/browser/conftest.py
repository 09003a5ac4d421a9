import pytest

from tests.support.chromium import start_chromium
from tests.support.phones import require_parts


@pytest.fixture(scope="session")
def parts():
    require_parts()


@pytest.fixture(scope="module")
def browser(parts, tmp_path_factory):
    with start_chromium(tmp_path_factory.mktemp("profile")) as session:
        yield session

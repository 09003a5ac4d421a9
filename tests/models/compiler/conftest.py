import pytest

from pocketfed.models.training.loading import seeded


@pytest.fixture(autouse=True)
def same_initial_weights():
    with seeded(0):
        yield

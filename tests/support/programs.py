"""Programs that tests need and pip does not install."""

import os

import pytest


def require(found, name):
    """A developer may lack it. Continuous integration may not, or it would pass without testing."""
    if not found:
        stop = pytest.fail if os.environ.get("POCKETFED_REQUIRE_PROGRAMS") else pytest.skip
        stop(f"needs {name}; `make test-programs` installs it")

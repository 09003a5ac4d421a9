import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pocketfed import PocketfedError, read_experiment
from pocketfed.commands.demo import QUICKSTART
from pocketfed.core.records import plain, read_record
from pocketfed.core.settings import Settings

CLEAN = read_experiment(QUICKSTART)
TEXT = (QUICKSTART / "experiment.toml").read_text()
KEYS = [f"{table}.{key}" for table, keys in plain(CLEAN.settings).items() for key in keys]
VALUES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.lists(st.integers(), max_size=2)
)


@given(st.sampled_from([*KEYS, "training", "training.seed.x"]), VALUES)
def test_any_value_is_taken_as_it_is_or_refused(key, value):
    with contextlib.suppress(PocketfedError):
        settings = CLEAN.changed({key: value}).settings
        assert read_record(Settings, plain(settings)) == settings
        table, name = key.split(".")
        assert plain(settings)[table][name] == (
            float(value) if isinstance(plain(settings)[table][name], float) else value
        )


@pytest.mark.parametrize(
    "content", [TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode()], ids=["bom", "crlf"]
)
def test_a_file_saved_on_windows_reads_the_same(tmp_path, content):
    (tmp_path / "experiment.toml").write_bytes(content)
    assert read_experiment(tmp_path).settings == CLEAN.settings


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.encode("utf-16"), "not UTF-8"),
        (b"#" * 2**21, "larger than 1 MB"),
        (TEXT.replace("[training]", "[Training]").encode(), "did you mean 'training'"),
        (TEXT.replace("= 0.1", "= nan").encode(), "learning_rate must be a number"),
        (TEXT.replace("= 12", "= true").encode(), "rounds must be a whole number"),
    ],
    ids=range(5),
)
def test_a_bad_file_names_the_cause(tmp_path, content, cause):
    (tmp_path / "experiment.toml").write_bytes(content)
    with pytest.raises(PocketfedError, match=cause):
        read_experiment(tmp_path)

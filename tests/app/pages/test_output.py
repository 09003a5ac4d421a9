import pytest

from pocketfed.core.errors import PocketfedError
from pocketfed.pages import output
from pocketfed.pages.output import replace_report


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_an_earlier_report_is_replaced_and_other_files_stay(tmp_path):
    replace_report(tmp_path, {"index.html": b"1", "stale.png": b"1", "edited.png": b"1"})
    for name in "notes.txt", "edited.png":
        (tmp_path / name).write_bytes(b"mine")
    replace_report(tmp_path, {"index.html": b"2"})
    assert contents(tmp_path) == {"index.html": b"2", "notes.txt": b"mine", "edited.png": b"mine"}


@pytest.mark.parametrize("earlier", [{}, {"index.html": b"1"}])
def test_a_users_file_or_edit_stops_everything(tmp_path, earlier):
    replace_report(tmp_path, earlier)
    (tmp_path / "index.html").write_bytes(b"mine")
    with pytest.raises(PocketfedError, match=r"index\.html is not as an earlier report left it"):
        replace_report(tmp_path, {"a.png": b"2", "index.html": b"2"})
    assert contents(tmp_path) == {"index.html": b"mine"}


def test_a_link_is_left_alone(tmp_path):
    (tmp_path / "index.html").symlink_to("nowhere")
    with pytest.raises(PocketfedError, match=r"index\.html"):
        replace_report(tmp_path, {"index.html": b"1"})


def test_a_report_that_was_cut_short_can_be_written_again(tmp_path, monkeypatch):
    replace_report(tmp_path, {"a.png": b"1", "b.png": b"1"})
    write = output.write_atomically

    def failing(path, content):
        if path.name == "b.png":
            raise OSError(28, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(PocketfedError, match="No space"):
        patch.setattr(output, "write_atomically", failing)
        replace_report(tmp_path, {"a.png": b"2", "b.png": b"2"})
    replace_report(tmp_path, {"a.png": b"3", "b.png": b"3"})
    assert contents(tmp_path) == {"a.png": b"3", "b.png": b"3"}

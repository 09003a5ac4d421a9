import hashlib
import json
import re
import shutil

import pytest
from PIL import Image

from pocketfed.core.errors import PocketfedError
from pocketfed.pages import report_page
from pocketfed.pages.report_page import replace_report


def contents(folder):
    """Each file without the checksum that ends a report's."""
    checksum = re.compile(rb"(<!-- pocketfed |....tEXtpocketfed).*", re.S)
    return {path.name: checksum.sub(b"", path.read_bytes()) for path in folder.glob("[!.]*")}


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
    write = report_page.write_atomically

    def failing(path, content):
        if path.name == "b.png":
            raise OSError(28, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(PocketfedError, match="No space"):
        patch.setattr(report_page, "write_atomically", failing)
        replace_report(tmp_path, {"a.png": b"2", "b.png": b"2"})
    replace_report(tmp_path, {"a.png": b"3", "b.png": b"3"})
    assert contents(tmp_path) == {"a.png": b"3", "b.png": b"3"}


def test_a_page_with_a_note_and_a_renamed_copy_are_the_users(tmp_path):
    replace_report(tmp_path, {"index.html": b"1", "a.png": b"1"})
    shutil.copy(tmp_path / "a.png", tmp_path / "figure-1.png")
    replace_report(tmp_path, {"index.html": b"2"})
    assert set(contents(tmp_path)) == {"index.html", "figure-1.png"}
    (tmp_path / "index.html").write_bytes(b"<p>My note" + (tmp_path / "index.html").read_bytes())
    with pytest.raises(PocketfedError, match=r"index\.html"):
        replace_report(tmp_path, {"index.html": b"3"})


def test_a_picture_with_its_checksum_is_a_valid_png(tmp_path):
    Image.new("RGB", (3, 2)).save(tmp_path / "plain.png")
    replace_report(tmp_path, {"a.png": (tmp_path / "plain.png").read_bytes()})
    Image.open(tmp_path / "a.png").verify()
    assert list(Image.open(tmp_path / "a.png").text) == ["pocketfed"]


def test_a_report_of_the_first_release_is_replaced_but_not_its_edited_files(tmp_path):
    names, content = (
        ["index.html", "stale.png", "edited.png"],
        {"sha256": hashlib.sha256(b"1").hexdigest(), "size": 1},
    )
    listed = {"format": 1, "files": [{"name": name, "content": content} for name in names]}
    (tmp_path / ".pocketfed-report.json").write_text(json.dumps(listed))
    for name, text in zip(names, ["1", "1", "mine"], strict=True):
        (tmp_path / name).write_text(text)
    replace_report(tmp_path, {"index.html": b"2"})
    assert contents(tmp_path) == {"index.html": b"2", "edited.png": b"mine"}

"""Shakespeare's plays with one client for each speaking role, from Project Gutenberg's 1994 edition."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.inputs.datasets.downloads import PublicFile, cached, first_present
from pocketfed.inputs.formats.base import Source, grouped, joined
from pocketfed.inputs.formats.text import windows
from pocketfed.runtime.schema import Schema

ARCHIVE = PublicFile(
    "https://www.gutenberg.org/files/100/old/old/1994-01-100.zip", "b8d60664a90939fa7b5d9f4dd064a1d5"
)
# MIT OpenCourseWare's copy of the same edition.
TEXT = PublicFile(
    "https://ocw.mit.edu/ans7870/6/6.006/s08/lecturenotes/files/t8.shakespeare.txt",
    "a810f89e9f8e213aebd06b9f8c5157d8",
)

_MAX_BYTES = 2**25
_NOTICE = re.compile(r"<<[^<>]*>>")
_TITLE = re.compile(r"^(\S.*)\n+by William Shakespeare$", re.MULTILINE)
_FIRST_SCENE = re.compile(r"^ *(ACT[ _]|Act |SCENE [I1]|INDUCTION|PROLOGUE)", re.MULTILINE)
_SPEECH = re.compile(
    r"( {0,2})((?!ACT\b|SCENE\b|Scene\b|Enter\b|Exit\b|Exeunt\b)[A-Z][A-Za-z ]{0,40})\. +(\S.*)"
)
_POEMS = ("THE SONNETS", "A LOVER'S COMPLAINT")


def load_shakespeare(folder: Path | None) -> Source:
    """Roles with two speeches or more. The last fifth of each role's speeches, rounded up, is test data."""
    folder = folder or cached("shakespeare", [ARCHIVE], substitute=TEXT)
    path = first_present(
        folder, [ARCHIVE.name, "100.txt", "pg100.txt", TEXT.name], "it, or its text as 100.txt or pg100.txt"
    )
    roles = {role: speeches for role, speeches in speeches_by_role(_read(path)).items() if len(speeches) > 1}
    if not roles:
        raise PocketfedError(f"{path} has no plays laid out as in the 1994 edition, {ARCHIVE.url}")
    schema = Schema(kind="text")
    train, test = [], []
    for speeches in roles.values():
        cut = len(speeches) * 4 // 5
        train.append(windows(["".join(speeches[:cut])], schema.sequence_length))
        test.append("".join(speeches[cut:]))
    owners = grouped(list(roles), np.repeat(np.arange(len(roles)), [len(part) for part in train]))
    return Source(schema, joined(train, path), windows(test, schema.sequence_length), owners)


def speeches_by_role(text: str) -> dict[str, list[str]]:
    """Each speech as one line, under an id such as "the-tempest.ariel"."""
    _, *works = _TITLE.split(_NOTICE.sub("", text.replace("\r\n", "\n")))
    roles: dict[str, list[str]] = {}
    for title, body in zip(works[::2], works[1::2], strict=True):
        if title not in _POEMS and (opening := _FIRST_SCENE.search(body)):
            for speaker, lines in _speeches(body[opening.start() :].partition("THE END")[0]):
                roles.setdefault(f"{_slug(title)}.{_slug(speaker)}", []).append(" ".join(lines) + "\n")
    return roles


def _speeches(play: str) -> Iterator[tuple[str, list[str]]]:
    """A speech opens with its speaker's name, and goes on in lines that are indented further."""
    lines = play.split("\n")
    openings = [_SPEECH.fullmatch(line) for line in lines]
    indents = [opening[1] for opening in openings if opening]
    indent = max(("", "  "), key=indents.count)  # The Comedy of Errors is set further left than the rest.
    speaker, said = "", list[str]()
    for line, opening in zip(lines, openings, strict=True):
        if opening and opening[1] == indent:
            if speaker:
                yield speaker, said
            speaker, said = opening[2], [_spoken(opening[3])]
        elif len(line) - len(line.lstrip()) in range(len(indent) + 2, len(indent) + 5) and line.strip():
            said.append(_spoken(line))
    if speaker:
        yield speaker, said


def _spoken(line: str) -> str:
    """Without the stage direction that may stand at the right margin."""
    return line.strip().partition("    ")[0]


def _slug(name: str) -> str:
    return "-".join(re.findall(r"[a-z]+", name.lower().replace("'", "")))


def _read(path: Path) -> str:
    with explained(path, UnicodeDecodeError, KeyError, zipfile.BadZipFile, zlib.error):
        text = zipfile.Path(path, "100.txt") if path.suffix == ".zip" else path
        with text.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise PocketfedError(f"larger than {_MAX_BYTES // 2**20} MB, which the complete works are not")
        return content.decode("utf-8-sig")

import json
from dataclasses import dataclass
from typing import Literal

import pytest

from pocketfed import PocketfedError
from pocketfed.core.files import from_json, to_json
from pocketfed.core.records import since


@dataclass(frozen=True)
class Part:
    old: int = 0
    new: int = since(2, 0)


@dataclass(frozen=True)
class Whole:
    parts: tuple[Part, ...]
    format: Literal[1, 2] = 1


def test_a_record_is_written_in_the_earliest_format_that_holds_it():
    assert json.loads(to_json(Whole((Part(old=5),)))) == {"parts": [{"old": 5}], "format": 1}
    newer = to_json(Whole((Part(), Part(new=7))))
    assert from_json(Whole, newer, newest_format=2) == Whole((Part(), Part(new=7)), format=2)
    with pytest.raises(PocketfedError, match="upgrade pocketfed"):
        from_json(Whole, newer, newest_format=1)

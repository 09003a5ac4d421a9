"""Checked conversion between frozen dataclasses and the plain values of JSON and TOML.

Experiment files, manifests, run state and wire messages are all declared as dataclasses and read here.
"""

import dataclasses
import difflib
import enum
import functools
import re
import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pocketfed.core.errors import PocketfedError

Record = TypeVar("Record")
Value = TypeVar("Value")


class RecordError(PocketfedError):
    """A value does not fit the record that was expected."""


@dataclass(frozen=True)
class Rule:
    """A constraint on a field, attached with `Annotated`. `expected` completes "must be ..."."""

    expected: str
    holds: Callable[[Any], object]


def between(low: float, high: float) -> Rule:
    return Rule(f"between {low:,} and {high:,}", lambda number: low <= number <= high)


def matching(pattern: str, expected: str) -> Rule:
    return Rule(expected, re.compile(pattern).fullmatch)


def at_most(length: int) -> Rule:
    return Rule(f"at most {length:,} long", lambda sized: len(sized) <= length)


Positive = Annotated[float, Rule("above 0", lambda number: number > 0)]
NonNegative = Annotated[float, Rule("0 or more", lambda number: number >= 0)]
Share = Annotated[float, between(0, 1)]
Count = Annotated[int, between(1, 10**9)]
Whole = Annotated[int, between(0, 2**53 - 1)]


def since(version: int, default: Value) -> Value:
    """Declares a field that format `version` added. While it has its default it is not written.

    So a record that uses nothing new is still one that earlier releases read.
    """
    return dataclasses.field(default=default, metadata={"since": version})


def format_needed(record: Any) -> int:
    """The earliest format that can hold a record."""
    if isinstance(record, tuple):
        return max(map(format_needed, record), default=1)
    if not dataclasses.is_dataclass(record):
        return 1
    return max(
        (
            max(field.metadata.get("since", 1), format_needed(value))
            for field in dataclasses.fields(record)
            if (value := getattr(record, field.name)) != field.default
        ),
        default=1,
    )


def read_record(kind: type[Record], value: object, *, skip_unknown: bool = False) -> Record:
    """Build the dataclass `kind` from plain values, or raise a RecordError that names the key at fault."""
    return typing.cast(Record, _read(kind, value, "", skip_unknown))


def plain(record: Any, *, skip_defaults: bool = False) -> Any:
    """The inverse of `read_record`."""
    if dataclasses.is_dataclass(record):
        return {
            field.name: plain(value, skip_defaults=skip_defaults)
            for field in dataclasses.fields(record)
            if (value := getattr(record, field.name)) != field.default
            or not (skip_defaults or "since" in field.metadata)
        }
    if isinstance(record, dict):
        return {name: plain(item, skip_defaults=skip_defaults) for name, item in record.items()}
    if isinstance(record, tuple):
        return [plain(item, skip_defaults=skip_defaults) for item in record]
    return record


def with_values(record: Record, values: Mapping[str, object]) -> Record:
    """A checked copy with other values for some dotted keys."""
    table = plain(record)
    for key, value in values.items():
        *parents, name = key.split(".")
        inner = table
        for parent in parents:
            if inner.get(parent) is None:
                inner[parent] = {}
            if not isinstance(inner := inner[parent], dict):
                raise RecordError(f"unknown key {key!r:.80}")
        inner[name] = value
    return read_record(type(record), table)


def differences(before: Any, after: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key whose value differs between two records of one kind, with both values."""
    if dataclasses.is_dataclass(before) and type(before) is type(after):
        for field in dataclasses.fields(before):
            name = field.name
            yield from differences(getattr(before, name), getattr(after, name), _child(key, name))
    elif before != after:
        yield key, before, after


def suggestion(word: str, choices: Iterable[str]) -> str:
    """ "; did you mean ...?" for the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word[:100].lower(), list(choices), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


_SCALARS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _child(key: str, name: str) -> str:
    return f"{key}.{name}" if key else name


def _options(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _bare(hint: Any) -> Any:
    return typing.get_args(hint)[0] if typing.get_origin(hint) is Annotated else hint


def _fits(hint: Any, value: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin is Literal:
        return any(type(value) is type(choice) and value == choice for choice in typing.get_args(hint))
    if origin is tuple:
        return isinstance(value, list | tuple)
    if origin is dict or dataclasses.is_dataclass(hint):
        return isinstance(value, dict)
    if isinstance(hint, enum.EnumType):
        return value in list(hint)
    if hint is float:  # The comparison also rules out NaN, and integers too large to convert.
        return type(value) is not bool and isinstance(value, int | float) and abs(value) <= sys.float_info.max
    return type(value) is hint


def _describe(hint: Any) -> str:
    if typing.get_origin(hint) is Literal:
        return " or ".join(repr(choice) for choice in typing.get_args(hint))
    if isinstance(hint, enum.EnumType):
        return _describe(Literal[tuple(map(str, hint))])
    return "a list" if typing.get_origin(hint) is tuple else _SCALARS.get(hint, "a table")


def _refusal(key: str, expected: str, value: object) -> RecordError:
    return RecordError(f"{key or 'the content'} must be {expected}, not {value!r:.60}")


def _read(hint: Any, value: Any, key: str, skip_unknown: bool) -> Any:
    options = _options(hint)
    option = next((option for option in options if _fits(_bare(option), value)), None)
    if option is None:
        named = [_describe(_bare(option)) for option in options if option is not types.NoneType]
        raise _refusal(key, " or ".join(named), value)
    bare = _bare(option)
    for rule in getattr(option, "__metadata__", ()):
        if not rule.holds(value):
            raise _refusal(key, rule.expected, value)
    if typing.get_origin(bare) is tuple:
        item_hint = typing.get_args(bare)[0]
        return tuple(_read(item_hint, item, f"{key}[{at}]", skip_unknown) for at, item in enumerate(value))
    if typing.get_origin(bare) is dict:
        item_hint = typing.get_args(bare)[1]
        return {name: _read(item_hint, item, _child(key, name), skip_unknown) for name, item in value.items()}
    if dataclasses.is_dataclass(bare):
        return _read_fields(bare, value, key, skip_unknown)
    return bare(value) if bare is float or isinstance(bare, enum.EnumType) else value


def _read_fields(kind: Any, table: dict[str, Any], key: str, skip_unknown: bool) -> Any:
    hints = _field_types(kind)
    if not skip_unknown:
        for name in table:
            if name not in hints:
                advice = suggestion(name, hints) or f"; the keys here are {', '.join(hints)}"
                raise RecordError(f"unknown key {_child(key, name)!r:.80}{advice}")
    values = {}
    for field in dataclasses.fields(kind):
        name = field.name
        if name in table:
            values[name] = _read(hints[name], table[name], _child(key, name), skip_unknown)
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise RecordError(f"{_child(key, name)} is missing")
    return kind(**values)

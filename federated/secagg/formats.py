"""The layout of what members and the server send each other. Members are numbered by the roster."""

import hashlib
import struct
from collections.abc import Collection
from typing import Literal

from pocketfed.core.errors import PeerError

Step = Literal["share", "mask", "confirm", "reveal"]

STEPS: tuple[Step, ...] = ("share", "mask", "confirm", "reveal")
KEY_BYTES, TAG_BYTES, SHARE_BYTES = 32, 16, 32
ENTRY_BYTES = 2 * KEY_BYTES  # In the roster: the key for sealing, then the key for masks.
ROSTER_HEADER_BYTES = 2 + KEY_BYTES  # The threshold, and the server's key.
KEYS_BYTES = ENTRY_BYTES + TAG_BYTES  # An entry, and a hash of the member's own seed.
SEALED_BYTES = 2 * SHARE_BYTES + TAG_BYTES


def context_of(terms: bytes, roster: bytes) -> bytes:
    """Every key depends on this, so members who were told different things produce only noise."""
    return hashlib.sha256(b"pocketfed secure sum 1" + hashlib.sha256(terms).digest() + roster).digest()


def nonce(step: int, sender: int, recipient: int) -> bytes:
    return struct.pack("<III", step, sender, recipient)


def seed_hash(seed: bytes) -> bytes:
    return hashlib.sha256(b"seed" + seed).digest()[:TAG_BYTES]


def pack_group(group: Collection[int], members: int) -> bytes:
    return sum(1 << member for member in group).to_bytes(-(-members // 8), "little")


def unpack_group(content: bytes, members: int) -> tuple[list[int], bytes]:
    """The group that `content` starts with, in order, and the rest."""
    length = -(-members // 8)
    bits = int.from_bytes(content[:length], "little")
    if len(content) < length or bits >> members:
        raise PeerError("malformed: a group does not fit the roster")
    return [member for member in range(members) if bits >> member & 1], content[length:]


def pieces(content: bytes, count: int, size: int) -> list[bytes]:
    if len(content) != count * size:
        raise PeerError(f"malformed: {len(content):,} bytes where {count * size:,} belong")
    return [content[start : start + size] for start in range(0, len(content), size)]

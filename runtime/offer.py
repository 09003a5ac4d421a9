"""A plan as devices fetch and keep it: two compressed blobs, of which the first names the second."""

import zlib
from dataclasses import dataclass
from typing import Literal

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import MAX_JSON_BYTES, from_json, to_json
from pocketfed.runtime.manifest import PLAN_FORMAT, BlobRef, Manifest

MAX_GRAPH_BYTES = 2**30


@dataclass(frozen=True, kw_only=True)
class Offer:
    format: Literal[1, 2] = 1
    manifest: Manifest
    graph: BlobRef

    @classmethod
    def unpack(cls, packed: bytes) -> "Offer":
        return from_json(cls, _inflate(packed, MAX_JSON_BYTES), newest_format=PLAN_FORMAT)

    def unpack_graph(self, packed: bytes) -> bytes:
        graph = _inflate(packed, min(self.manifest.model_graph.size, MAX_GRAPH_BYTES))
        if BlobRef.of(graph) != self.manifest.model_graph:
            raise PocketfedError("its graph does not match its manifest")
        return graph


def pack(manifest: Manifest, graph: bytes) -> tuple[bytes, bytes]:
    """The offer and the graph."""
    packed = zlib.compress(graph)
    return zlib.compress(to_json(Offer(manifest=manifest, graph=BlobRef.of(packed)))), packed


def _inflate(packed: bytes, limit: int) -> bytes:
    with explained("it is corrupt", zlib.error):
        return zlib.decompressobj().decompress(packed, limit + 1)

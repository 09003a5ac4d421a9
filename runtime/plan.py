"""A plan: in memory, as a folder, and as the offer that devices fetch."""

import dataclasses
import io
import json
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import (
    MAX_JSON_BYTES,
    fingerprint,
    from_json,
    new_folder,
    read_json,
    read_npz,
    to_json,
    to_npz,
    write_atomically,
)
from pocketfed.core.records import with_values
from pocketfed.runtime.manifest import PLAN_FORMAT, BlobRef, Manifest

MAX_GRAPH_BYTES = 2**30
_MANIFEST, _MODEL, _SERVER = "manifest.json", "model.tflite", "server.tflite"
_INITIAL, _KERAS, _NEXT_SERVER = "initial.npz", "keras.zip", "server.next.tflite"


@dataclass(frozen=True, eq=False)
class Plan:
    manifest: Manifest
    model_graph: bytes
    server_graph: bytes
    initial_weights: list[Array]
    saved_keras: bytes

    @property
    def keras_version(self) -> str | None:
        """The version of Keras that built the model, or None if keras.zip is damaged."""
        try:
            with zipfile.ZipFile(io.BytesIO(self.saved_keras)) as archive:
                return str(json.loads(archive.read("metadata.json"))["keras_version"])
        except (zipfile.BadZipFile, KeyError, ValueError):
            return None

    def amended(self, *, rounds: int | None = None, min_devices: int | None = None) -> "Plan":
        """The same plan with the settings that whoever serves it may choose."""
        chosen = {"training.rounds": rounds, "fleet.min_devices": min_devices}
        settings = with_values(self.manifest.settings, {k: v for k, v in chosen.items() if v is not None})
        budget = self.manifest.budget
        if budget is not None and min_devices is not None:  # The noise does not depend on the denominator.
            budget = dataclasses.replace(budget, expected_cohort=settings.expected_cohort)
        return dataclasses.replace(
            self, manifest=dataclasses.replace(self.manifest, settings=settings, budget=budget)
        )


def write_plan(plan: Plan, folder: Path) -> None:
    with new_folder(folder) as draft:
        for name, content in (
            (_MODEL, plan.model_graph),
            (_SERVER, plan.server_graph),
            (_INITIAL, to_npz(*plan.initial_weights)),
            (_KERAS, plan.saved_keras),
            (_MANIFEST, to_json(plan.manifest)),
        ):
            write_atomically(draft / name, content)


def update_plan(plan: Plan, folder: Path) -> None:
    """Rewrites a plan's manifest and its server graph. After a crash in between, `read_plan` finds either."""
    write_atomically(folder / _NEXT_SERVER, plan.server_graph)
    write_atomically(folder / _MANIFEST, to_json(plan.manifest))
    (folder / _NEXT_SERVER).replace(folder / _SERVER)


def read_manifest(folder: Path) -> Manifest:
    if not (folder / _MANIFEST).is_file():
        raise PocketfedError(f"{folder} is not a plan: it has no {_MANIFEST} (`pocketfed export` writes one)")
    return read_json(Manifest, folder / _MANIFEST, newest_format=PLAN_FORMAT)


def read_plan(folder: Path) -> Plan:
    manifest, server_graph = read_manifest(folder), _read(folder / _SERVER)
    if BlobRef.of(server_graph) != manifest.server_graph and (folder / _NEXT_SERVER).exists():
        server_graph = _read(folder / _NEXT_SERVER)
    plan = Plan(
        manifest,
        model_graph=_read(folder / _MODEL),
        server_graph=server_graph,
        initial_weights=list(read_npz(folder / _INITIAL).values()),
        saved_keras=_read(folder / _KERAS),
    )
    for name, intact in (
        (_MODEL, BlobRef.of(plan.model_graph) == manifest.model_graph),
        (_SERVER, BlobRef.of(plan.server_graph) == manifest.server_graph),
        (_INITIAL, fingerprint(plan.initial_weights) == manifest.origin.initial_weights),
    ):
        if not intact:
            raise PocketfedError(
                f"{folder / name} does not match the plan's manifest; copy or export it again"
            )
    return plan


def _read(path: Path) -> bytes:
    with explained(path):
        return path.read_bytes()


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A plan as devices fetch and keep it: a compressed blob that names the compressed graph."""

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

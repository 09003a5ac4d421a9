"""The plans that a device has fetched, kept by hash in memory and on disk."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from pocketfed.broker.protocol.transfer import Blob
from pocketfed.models.files import from_json, write_atomically
from pocketfed.models.plan.manifest import PLAN_FORMAT, BlobRef, Manifest
from pocketfed.models.plan.runtime import Runtime

_FILES_KEPT = 16


@dataclass(frozen=True)
class LoadedPlan:
    ref: BlobRef
    manifest: Manifest
    runtime: Runtime


class PlanCache:
    """Devices that share a worker thread may share one of these, and with it a single runtime."""

    def __init__(self, folder: Path, *, threads: int = 1) -> None:
        self._folder, self._threads = folder, threads
        self._fetched: dict[BlobRef, bytes] = {}
        self._loaded: LoadedPlan | None = None

    def load(self, ref: BlobRef, fetched: Blob | None) -> LoadedPlan | BlobRef:
        """The plan whose manifest is `ref`, or the part of it that has to be fetched next."""
        if self._loaded is not None and self._loaded.ref == ref:
            return self._loaded
        if fetched is not None:
            self._keep(fetched)
        content = self._find(ref)
        if content is None:
            return ref
        manifest = from_json(Manifest, content, newest_format=PLAN_FORMAT)
        graph = self._find(manifest.model_graph)
        if graph is None:
            return manifest.model_graph
        self._fetched.clear()
        self._loaded = LoadedPlan(ref, manifest, Runtime(graph, manifest.model, threads=self._threads))
        return self._loaded

    def _find(self, ref: BlobRef) -> bytes | None:
        if ref not in self._fetched:
            with contextlib.suppress(OSError):
                content = (self._folder / ref.sha256).read_bytes()
                if BlobRef.of(content) == ref:
                    self._fetched[ref] = content
        return self._fetched.get(ref)

    def _keep(self, blob: Blob) -> None:
        self._fetched[blob.ref] = blob.content
        with contextlib.suppress(
            OSError
        ):  # On a full or read-only card, the plan is fetched again next time.
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder / blob.ref.sha256, blob.content, durable=False)
            ours = self._folder.glob("[0-9a-f]" * len(blob.ref.sha256))
            for stale in sorted(ours, key=lambda path: path.stat().st_mtime)[:-_FILES_KEPT]:
                stale.unlink()

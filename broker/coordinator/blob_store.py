"""The blobs that devices may fetch just now."""

import dataclasses

from pocketfed.broker.protocol.messages import MODEL_TASKS, DeviceTask, short
from pocketfed.broker.protocol.transfer import Blob


class BlobStore:
    def __init__(self, offer: Blob, graph: Blob) -> None:
        self.offer, self._plan = offer, (offer, graph)
        self._whole: Blob | None = None
        self._differences: dict[str, Blob] = {}
        self._index()

    def put_model(self, whole: Blob) -> None:
        self._whole, self._differences = whole, {}
        self._index()

    def put_differences(self, by_base: dict[str, Blob]) -> None:
        self._differences |= by_base
        self._index()

    def put_questions(self, blobs: list[Blob]) -> None:
        """In place of those shown before."""
        self._index(*blobs)

    def has_difference(self, base: str) -> bool:
        return base in self._differences

    def find(self, name: str) -> Blob | None:
        return self._blobs.get(name)

    def tailored(self, task: DeviceTask, holds: str | None) -> DeviceTask:
        """The task with the least download that brings a device from the model it `holds` to the task's."""
        if task.kind not in MODEL_TASKS or task.model == holds or self._whole is None:
            return task
        if holds in self._differences:
            return dataclasses.replace(task, base=holds, blob=self._differences[holds].ref)
        return dataclasses.replace(task, blob=self._whole.ref)

    def _index(self, *extra: Blob) -> None:
        blobs = (*self._plan, *filter(None, [self._whole]), *self._differences.values(), *extra)
        self._blobs = {short(blob.ref): blob for blob in blobs}

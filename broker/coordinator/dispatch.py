"""Giving devices their tasks, and the model that those start from."""

from collections.abc import Collection, Mapping
from typing import Any

from pocketfed.broker.coordinator.machine import Script, Switchboard, Work
from pocketfed.broker.coordinator.task_group import Call, Judge, Patience
from pocketfed.broker.protocol.messages import Task, TaskKind, inline, new_token
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.core.arrays import Vector
from pocketfed.federated.compression.downloads import Downlink
from pocketfed.federated.sampling import Quota
from pocketfed.runtime.manifest import Manifest


class Dispatcher:
    def __init__(self, board: Switchboard, manifest: Manifest, patience: Patience) -> None:
        self.board, self.downlink, self._patience = board, Downlink(manifest), patience
        self._is_compressed = manifest.settings.compression.level != "none"

    def publish(self, weights: Vector, *, final: bool) -> Script[None]:
        def encode() -> Blob:
            self.downlink.publish(weights, final=final)
            return Blob.of(self.downlink.whole)

        self.board.shelf.show_model((yield Work(encode)))

    def task(self, kind: TaskKind, number: int, **terms: Any) -> Task:
        return Task(token=new_token(), kind=kind, round=number, model=self.downlink.model.id, **terms)

    def assign(
        self,
        task: Task,
        devices: Collection[str],
        judge: Judge,
        quota: Quota | None = None,
        *,
        max_bytes: int = 0,
    ) -> Script[Call]:
        """Give `devices` one task that starts from the current model, and wait for their answers."""
        shelf, members = self.board.shelf, self.board.roster.members
        held = {members[device].status.holds for device in devices} - {task.model}
        bases = [base for base in held if self._is_compressed and base and not shelf.has_difference(base)]
        if bases:
            found = yield Work(lambda: {base: self.downlink.difference(base) for base in bases})
            shelf.show_differences({base: Blob.of(payload) for base, payload in found.items() if payload})
        return (yield from self._call(dict.fromkeys(devices, task), judge, quota, max_bytes))

    def ask(
        self, kind: TaskKind, number: int, questions: Mapping[str, bytes], judge: Judge, *, max_bytes: int
    ) -> Script[Call]:
        """Give each device bytes of its own to answer."""
        tasks, blobs = {}, []
        for device, content in questions.items():
            if (data := inline(content)) is None:
                blobs.append(Blob.of(content))
            blob = blobs[-1].ref if data is None else None
            tasks[device] = Task(token=new_token(), kind=kind, round=number, data=data, blob=blob)
        self.board.shelf.show_questions(blobs)
        return (yield from self._call(tasks, judge, None, max_bytes))

    def _call(
        self, tasks: dict[str, Task], judge: Judge, quota: Quota | None, max_bytes: int
    ) -> Script[Call]:
        call = Call(
            tasks,
            judge,
            goal=len(tasks) if quota is None else quota.goal,
            quorum=max(1, len(tasks) // 2 if quota is None else quota.quorum),
            max_blob_bytes=max_bytes,
            patience=self._patience,
            now=self.board.now,
        )
        yield call
        return call

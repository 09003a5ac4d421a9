"""Giving devices their tasks, and the model that those start from."""

from collections.abc import Collection, Mapping
from typing import Any

from pocketfed.broker.coordinator.machine import CoordinatorMachine
from pocketfed.broker.coordinator.task_group import AnswerHandler, DeadlinePolicy, TaskGroup
from pocketfed.broker.protocol.messages import DeviceTask, TaskKind, inline, new_token
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.core.arrays import Vector
from pocketfed.federated.backend import Script, Work
from pocketfed.federated.compression.downloads import Downlink
from pocketfed.federated.sampling import Quota
from pocketfed.runtime.manifest import Manifest


class Dispatcher:
    def __init__(self, machine: CoordinatorMachine, manifest: Manifest, policy: DeadlinePolicy) -> None:
        self.machine, self.downlink, self._policy = machine, Downlink(manifest), policy
        self._is_compressed = manifest.settings.compression.level != "none"

    def publish(self, weights: Vector, *, final: bool) -> Script[None]:
        def encode() -> Blob:
            self.downlink.publish(weights, final=final)
            return Blob.of(self.downlink.whole)

        self.machine.blobs.put_model((yield Work(encode)))

    def task(self, kind: TaskKind, **terms: Any) -> DeviceTask:
        return DeviceTask(token=new_token(), kind=kind, model=self.downlink.model.id, **terms)

    def assign(
        self,
        task: DeviceTask,
        devices: Collection[str],
        handler: AnswerHandler,
        quota: Quota | None = None,
        *,
        max_bytes: int = 0,
    ) -> Script[TaskGroup]:
        """Give `devices` one task that starts from the current model, and wait for their answers."""
        blobs, members = self.machine.blobs, self.machine.roster.members
        held = {members[device].status.holds for device in devices} - {task.model}
        bases = [base for base in held if self._is_compressed and base and not blobs.has_difference(base)]
        if bases:
            found = yield Work(lambda: {base: self.downlink.difference(base) for base in bases})
            blobs.put_differences({base: Blob.of(payload) for base, payload in found.items() if payload})
        return (yield from self._wait_for(dict.fromkeys(devices, task), handler, quota, max_bytes))

    def ask(
        self,
        kind: TaskKind,
        number: int,
        questions: Mapping[str, bytes],
        handler: AnswerHandler,
        *,
        max_bytes: int,
    ) -> Script[TaskGroup]:
        """Give each device bytes of its own to answer."""
        tasks, blobs = {}, []
        for device, content in questions.items():
            if (data := inline(content)) is None:
                blobs.append(Blob.of(content))
            blob = blobs[-1].ref if data is None else None
            tasks[device] = DeviceTask(token=new_token(), kind=kind, round=number, data=data, blob=blob)
        self.machine.blobs.put_questions(blobs)
        return (yield from self._wait_for(tasks, handler, None, max_bytes))

    def _wait_for(
        self, tasks: dict[str, DeviceTask], handler: AnswerHandler, quota: Quota | None, max_bytes: int
    ) -> Script[TaskGroup]:
        group = TaskGroup(
            tasks,
            handler,
            goal=len(tasks) if quota is None else quota.goal,
            quorum=max(1, len(tasks) // 2 if quota is None else quota.quorum),
            max_blob_bytes=max_bytes,
            policy=self._policy,
            now=self.machine.now,
        )
        yield group
        return group

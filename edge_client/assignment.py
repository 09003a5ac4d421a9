"""What passes between a device's network thread and its worker."""

import dataclasses
from dataclasses import dataclass
from typing import Protocol

from pocketfed.broker.protocol.messages import Answer, DeviceTask, Problem, inline
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.core.errors import PocketfedError
from pocketfed.runtime.manifest import BlobRef

FETCH_SHARE = 0.1  # Of a task's progress.


class DeviceError(PocketfedError):
    """Ends the device. The coordinator learns the kind of `problem`, and never the message."""

    def __init__(self, problem: Problem, message: str) -> None:
        super().__init__(message)
        self.problem = problem


class Abandoned(Exception):
    """The task was called off while the worker was at it."""


@dataclass(frozen=True)
class TaskResult:
    answer: Answer
    blob: Blob | None = None

    @classmethod
    def carrying(cls, content: bytes, answer: Answer | None = None) -> "TaskResult":
        """An answer with `content`, inside the message if it fits and otherwise as a blob."""
        blob = None if (data := inline(content)) is not None else Blob.of(content)
        return cls(dataclasses.replace(answer or Answer(), data=data, blob=blob.ref if blob else None), blob)


@dataclass(eq=False)
class Assignment:
    """A task in hand. The worker's thread calls `report`; everything else is the network thread's."""

    task: DeviceTask
    progress: float = 0.0
    is_started: bool = False
    is_abandoned: bool = False
    is_reported: bool = False
    is_uploading: bool = False
    result: TaskResult | None = None

    def is_for(self, task: DeviceTask | None) -> bool:
        """A task's download depends on what the device holds, so once that is done only its token counts."""
        return task == self.task or (self.is_started and task is not None and task.token == self.task.token)

    def report(self, share: float) -> None:
        if self.is_abandoned:
            raise Abandoned
        self.progress = FETCH_SHARE + (0.99 - FETCH_SHARE) * min(share, 1.0)


@dataclass(frozen=True)
class DataHealth:
    """How much of a device's data is left out as damaged, and whether too little is left to train on.

    It `is_new` if it has changed since the device last trained.
    """

    omitted_rows: int = 0
    omitted_files: int = 0
    is_unfit: bool = False
    is_new: bool = False


class Worker(Protocol):
    """The part of a device that touches files and trains. It is called off the network thread."""

    health: DataHealth

    def check_data(self) -> None:
        """Look at the data again, and update `health`."""

    def may_train(self) -> bool:
        """The owner's latest word. This one is called on the network thread, and must not wait."""

    def holds(self) -> str | None:
        """The id of the model in hand. This one, too, is called on the network thread."""

    def in_use(self) -> str | None:
        """The id of the model that the device predicts with. This, too, is called on the network thread."""

    def load_plan(self, offer: BlobRef, fetched: Blob | None, *, needs_data: bool) -> BlobRef | None:
        """Load the plan, or say which blob is still missing. Unfit data is a fault if it `needs_data`."""

    def perform(self, assignment: Assignment, content: bytes) -> TaskResult | None:
        """None if `content` does not lead from the model in hand to the task's."""

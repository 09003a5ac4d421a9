"""Devices that send something other than their update."""

import dataclasses

import numpy as np

from pocketfed.broker.protocol.transfer import Blob
from pocketfed.edge_client.assignment import TaskResult
from pocketfed.edge_client.worker import LocalWorker


def spoiling(change):
    class Spoiler(LocalWorker):
        def perform(self, assignment, content):
            result = super().perform(assignment, content)
            if result.blob is None:
                return result
            content, fields = change(result.blob.content)
            blob = Blob.of(content)
            return TaskResult(dataclasses.replace(result.answer, blob=blob.ref, **fields), blob)

    return {"worker": Spoiler}


def times(factor):
    return lambda content: (content[:8] + (np.frombuffer(content, "<f4", offset=8) * factor).tobytes(), {})

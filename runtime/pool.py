"""A LiteRT runtime for each core, for the machines that train or evaluate on many examples at once."""

import os
import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Self, TypeVar

from pocketfed.runtime.features import POOL_CACHE_BYTES, FeatureCache
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.signatures import Runtime

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 16


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class RuntimePool:
    def __init__(self, graph: bytes, spec: ModelSpec, *, threads: int | None = None) -> None:
        self._threads = threads or min(usable_cores(), _MAX_THREADS)
        self._executor = ThreadPoolExecutor(self._threads, thread_name_prefix="pocketfed-runtime")
        self._idle: queue.SimpleQueue[Runtime] = queue.SimpleQueue()
        cache = FeatureCache(POOL_CACHE_BYTES)
        for _ in range(self._threads):
            self._idle.put(Runtime(graph, spec, cache=cache))
        self._is_closing = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closing = True
        self._executor.shutdown(cancel_futures=True)

    def map(self, work: Callable[[Runtime, Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Results in order. Only a few are ever held, however many items there are."""

        def run(item: Item) -> Result:
            runtime = self._idle.get()
            try:
                return work(runtime, item)
            finally:
                self._idle.put(runtime)

        ahead: deque[Future[Result]] = deque()
        for item in items:
            ahead.append(self._executor.submit(run, item))
            if len(ahead) > 4 * self._threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    def stop_if_closing(self, _: object = None) -> None:
        """Long work calls this as it goes, so that Ctrl-C does not wait for it."""
        if self._is_closing:
            raise CancelledError

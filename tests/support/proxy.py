"""A loopback proxy in front of a broker that records messages and makes the network as bad as one likes."""

import asyncio
import contextlib
import random
import threading
from typing import NamedTuple

from pocketfed.broker.protocol.messages import decode
from pocketfed.core.errors import PeerError

_PUBLISH = 3


class Seen(NamedTuple):
    to_broker: bool
    topic: str
    payload: bytes

    @property
    def message(self):
        with contextlib.suppress(PeerError):
            return decode(self.payload)


class Proxy:
    def __init__(self, port, *, seed=0, drop=0.0, duplicate=0.0, delay=0.0, bits_per_second=None, keep=None):
        self._target, self._random, self._rate = port, random.Random(seed), bits_per_second
        self._drop, self._duplicate, self._delay = drop, duplicate, delay
        self._keep = keep or (lambda seen: True)
        self.seen, self.faults, self._writers = [], 0, set()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._join, "127.0.0.1", 0))
        self.url = f"mqtt://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def cut(self):
        self._loop.call_soon_threadsafe(lambda: [writer.transport.abort() for writer in list(self._writers)])

    async def _close(self):
        self._server.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for writer in list(self._writers):
            writer.transport.abort()
        await asyncio.gather(*others, return_exceptions=True)

    async def _join(self, client_reader, client_writer):
        writers = [client_writer]
        with contextlib.suppress(OSError):
            broker_reader, broker_writer = await asyncio.open_connection("127.0.0.1", self._target)
            writers.append(broker_writer)
            self._writers.update(writers)
            await asyncio.gather(
                self._pump(client_reader, broker_writer, True),
                self._pump(broker_reader, client_writer, False),
            )
        self._writers.difference_update(writers)
        for writer in writers:
            writer.close()

    async def _pump(self, reader, writer, to_broker):
        with contextlib.suppress(OSError, asyncio.IncompleteReadError), contextlib.closing(writer):
            while not writer.is_closing():
                head = await reader.readexactly(2)
                while head[-1] & 0x80:
                    head += await reader.readexactly(1)
                body = await reader.readexactly(sum((b & 0x7F) << 7 * at for at, b in enumerate(head[1:])))
                for _ in range(
                    self._copies(writer, head, body, to_broker) if head[0] >> 4 == _PUBLISH else 1
                ):
                    await self._write(writer, head + body)

    def _copies(self, writer, head, body, to_broker):
        end = 2 + int.from_bytes(body[:2])
        if self._keep(seen := Seen(to_broker, body[2:end].decode(), body[end:])):
            self.seen.append(seen)
        luck = self._random.random()
        if luck >= self._drop + self._duplicate + self._delay:
            return 1
        self.faults += 1
        if luck >= self._drop:  # A duplicate is late too, which makes it a replay.
            late = self._random.uniform(0, 0.5)
            self._loop.call_later(late, lambda: writer.is_closing() or writer.write(head + body))
        return int(self._drop <= luck < self._drop + self._duplicate)

    async def _write(self, writer, packet):
        piece = len(packet) if self._rate is None else max(1400, int(self._rate) // 800)
        for start in range(0, len(packet), piece):
            if self._rate is not None:
                await asyncio.sleep(8 * len(packet[start : start + piece]) / self._rate)
            writer.write(packet[start : start + piece])
            await writer.drain()

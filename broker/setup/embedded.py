"""A broker for `demo` and `rehearse`, on a free loopback port. It prints its URL."""

import asyncio
import logging

from amqtt.broker import Broker

_HOST = "127.0.0.1"


async def serve_forever() -> None:
    logging.disable(logging.CRITICAL)
    broker = Broker(
        {
            "listeners": {"default": {"type": "tcp", "bind": f"{_HOST}:0"}},
            "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
        }
    )
    await broker.start()
    # amqtt has no public way to learn the port that the system chose.
    port = broker._servers["default"].instance.sockets[0].getsockname()[1]
    print(f"mqtt://{_HOST}:{port}", flush=True)
    await asyncio.Event().wait()

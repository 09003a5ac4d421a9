"""Measuring what a fleet's traffic wastes."""

from pocketfed.broker.protocol.messages import Chunk, decode


def overheads(traffic):
    """Up and down: all the bytes of these (topic, payload) pairs, over those of their distinct chunks."""
    for direction in "/up/", "/down/":
        sent = [(topic, payload, decode(payload)) for topic, payload in traffic if direction in topic]
        needed = {(topic, m.blob, m.index): len(m.data) for topic, _, m in sent if isinstance(m, Chunk)}
        yield sum(len(payload) for _, payload, _ in sent) / sum(needed.values())

"""One state machine's connection to the broker, on paho.

Everything is sent at QoS 0 on a clean session. The protocol repeats whatever matters, and at QoS 1 paho
would resend a message that the broker refuses for ever.
"""

import contextlib
import logging
import random
import secrets
import selectors
import socket
import ssl
from collections import deque
from enum import Enum, auto
from typing import Any

from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion

from pocketfed.broker.protocol.machine import Machine
from pocketfed.broker.protocol.messages import Probe, encode, new_token
from pocketfed.broker.protocol.timing import BackoffTimer
from pocketfed.broker.protocol.topics import DOT
from pocketfed.broker.transport.address import Access, parse_url, tls_context
from pocketfed.core.errors import PocketfedError

KEEPALIVE_SECONDS = 30
HANDSHAKE_SECONDS = 10.0
_FIRST_BACKOFF, _LONGEST_BACKOFF, _STABLE_SECONDS = 0.25, 30.0, 5.0
_READS_PER_TURN = 32

log = logging.getLogger("pocketfed")


class LoginError(PocketfedError):
    """The broker does not know this login, or no longer does."""


class _State(Enum):
    DOWN = auto()
    LOGGING_IN = auto()
    SUBSCRIBING = auto()
    PROBING = auto()
    UP = auto()


def backoff(failures: int) -> float:
    """Seconds to wait. The jitter keeps a fleet from returning to a restarted broker all at once."""
    return min(_FIRST_BACKOFF * 2.0 ** min(failures, 16), _LONGEST_BACKOFF) * random.uniform(0.5, 1)


class Connection:
    """A broker that goes away is waited for. One that is missing at the start is an error, as a rule."""

    def __init__(
        self,
        machine: Machine,
        access: Access,
        selector: selectors.BaseSelector,
        *,
        client_type: type[mqtt.Client] = mqtt.Client,
    ) -> None:
        self.machine = machine
        self._selector = selector
        self._endpoint = parse_url(access.broker)
        self._state = _State.DOWN
        self._since = self._retry_at = 0.0
        self._failures, self._waiting_because = 0, ""
        self._has_answered = self._has_been_up = False
        self._unproven = set(machine.probes)
        self._probe = encode(Probe(new_token()))
        self._dot = "."  # Escaped only where it must be, since ACLs and older devices spell it out.
        self._watched = 0
        # paho's callbacks only record, so that no exception can leave it half-way through a packet.
        self._events: deque[tuple[Any, ...]] = deque()
        client_id = access.client_id or f"pf{secrets.token_hex(10)}"
        self._client = client = client_type(
            CallbackAPIVersion.VERSION2, client_id, reconnect_on_failure=False
        )
        client.on_connect = lambda _c, _u, _f, code, _p: self._events.append((self._on_login, code))
        client.on_subscribe = lambda _c, _u, _m, codes, _p: self._events.append((self._on_grant, codes))
        client.on_message = lambda _c, _u, message: self._events.append((self._on_message, message))
        client.on_socket_close = lambda _c, _u, closing: self._unwatch(closing)
        if access.username is not None:
            client.username_pw_set(access.username, access.password)
        if self._endpoint.tls:
            client.tls_set_context(tls_context(access))

    @property
    def is_open(self) -> bool:
        return self._state is not _State.DOWN and self._client.socket() is not None

    def forget_failures(self) -> None:
        """The network is known to be back, so a broker that was lost is tried again at once."""
        self._failures, self._retry_at = 0, 0.0

    def tick(self, now: float) -> None:
        if self._state is _State.DOWN:
            if now >= self._retry_at:
                self._connect(now)
            return
        self._client.loop_misc()
        if self._state is _State.UP:
            self.machine.tick(now)
        elif now - self._since > HANDSHAKE_SECONDS:
            if self._state is _State.PROBING:
                raise self._denied(f"lets no message through on {min(self._unproven)}")
            self._lost("it does not answer as an MQTT broker", now)
        elif self._state is _State.PROBING and self._probe_retry_timer.is_due(now):
            self._send_probes()

    def read(self, now: float) -> None:
        reads = 0
        # TLS may hold decrypted bytes of which the selector knows nothing.
        while reads < _READS_PER_TURN or self._has_decrypted_bytes():
            reads += 1
            try:
                self._client.loop_read()
            except (ValueError, IndexError, KeyError):  # What paho raises on bytes that are not MQTT.
                self._lost("it does not answer as an MQTT broker", now)
            if not self._events and not self._has_decrypted_bytes():
                if reads == 1 and self._state is _State.PROBING:  # The echo may be behind a slow chunk.
                    self._since = now
                break
            while self._events:
                handler, event = self._events.popleft()
                handler(event, now)

    def flush(self, now: float) -> None:
        """Send while the socket takes it. The rest stays with the machine, which knows what goes first."""
        if self._state is _State.UP and self._subscribed is not self.machine.subscriptions:
            self._resubscribe()
        if self._client.want_write():
            self._client.loop_write()
        while self._state is _State.UP and self._client.socket() and not self._client.want_write():
            publication = self.machine.next_publication()
            if publication is None:
                break
            self._client.publish(
                self._spelt(publication.topic), publication.payload, retain=publication.retain
            )
        connection: Any = self._client.socket()
        if connection is None:
            if self._state is not _State.DOWN:
                self._lost("it closed the connection", now)
            return
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._client.want_write() else 0)
        if events != self._watched:
            (self._selector.modify if self._watched else self._selector.register)(connection, events, self)
            self._watched = events

    def close(self, fault: BaseException | None, now: float) -> None:
        self.machine.close(fault)
        with contextlib.suppress(PocketfedError):
            self.flush(now)
        self._disconnect()

    def _connect(self, now: float) -> None:
        try:
            self._client.connect(self._endpoint.host, self._endpoint.port, KEEPALIVE_SECONDS)
            connection: Any = self._client.socket()
            if connection is not None:  # Nagle's delay would make every round trip take 88 ms.
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except ssl.SSLCertVerificationError as fault:
            self._lost(f"its certificate is not trusted ({fault.verify_message.rstrip('.')})", now)
        except (ssl.SSLError, ConnectionResetError):
            self._lost("the TLS handshake failed; if this port has no TLS, write mqtt://", now)
        except OSError as fault:
            self._lost(str(fault.strerror or fault), now)
        else:
            self._enter(_State.LOGGING_IN, now)

    def _on_login(self, code: Any, now: float) -> None:
        if code in ("Not authorized", "Bad user name or password", "Client identifier not valid"):
            raise LoginError(f"the broker at {self._endpoint} denied the login: {str(code).lower()}")
        if code.is_failure:
            self._lost(str(code).lower(), now)
            return
        self._has_answered = True
        self._enter(_State.SUBSCRIBING, now)
        self._subscribed = self.machine.subscriptions
        self._client.subscribe([(self._spelt(topic), 0) for topic in self._subscriptions()])

    def _on_grant(self, codes: list[Any], now: float) -> None:
        if self._state is not _State.SUBSCRIBING:
            return
        for topic, code in zip(self._subscriptions(), codes, strict=False):
            if code.is_failure:
                if "." in topic and self._escape_dots(now):
                    return
                raise self._denied(f"refused a subscription to {topic}")
        if self._unproven:
            # MQTT 3.1.1 reports a denied publish as a success, so only an echo proves access.
            self._enter(_State.PROBING, now)
            self._probe_retry_timer = BackoffTimer(now, first=0.2, longest=0.5)
            self._send_probes()
        else:
            self._come_up(now)

    def _on_message(self, message: mqtt.MQTTMessage, now: float) -> None:
        topic = message.topic.replace(self._dot, ".")
        if self._state is _State.UP or message.retain:
            self.machine.receive(topic, bytes(message.payload), now)
        elif self._state is _State.PROBING and message.payload == self._probe:
            if topic not in self.machine.probes and self._escape_dots(now):  # RabbitMQ makes slashes of them.
                return
            if topic in self._subscriptions()[len(self.machine.subscriptions) :]:
                self._client.unsubscribe(message.topic)
            self._unproven.discard(topic)
            if not self._unproven:
                self._come_up(now)

    def _resubscribe(self) -> None:
        """Follows a change in the machine's subscriptions, the new ones first so that nothing is missed."""
        before, self._subscribed = set(self._subscribed), self.machine.subscriptions
        for topic in set(self._subscribed) - before:
            self._client.subscribe(self._spelt(topic))
        for topic in before - set(self._subscribed):
            self._client.unsubscribe(self._spelt(topic))

    def _escape_dots(self, now: float) -> bool:
        """Start again with the other spelling, unless that has been tried or this one has worked."""
        if self._dot == DOT or self._has_been_up:
            return False
        self._dot = DOT
        self._disconnect()
        self._enter(_State.DOWN, now)
        return True

    def _spelt(self, topic: str) -> str:
        return topic.replace(".", self._dot)

    def _subscriptions(self) -> list[str]:
        lasting = self.machine.subscriptions
        return [
            *lasting,
            *(t for t in sorted(self._unproven) if not any(mqtt.topic_matches_sub(s, t) for s in lasting)),
        ]

    def _send_probes(self) -> None:
        for topic in self._unproven:
            self._client.publish(self._spelt(topic), self._probe)

    def _come_up(self, now: float) -> None:
        if self._has_been_up:
            log.info("reconnected to the broker")
        self._has_been_up = True
        self._enter(_State.UP, now)
        self.machine.discard_unsent()
        self.machine.connected(now)

    def _lost(self, cause: str, now: float) -> None:
        self._disconnect()
        if not self._has_answered:
            if self._state is _State.LOGGING_IN and not self._endpoint.tls:
                cause += "; if this port has TLS, write mqtts://"
            if not self.machine.waits_for_broker:
                raise PocketfedError(f"cannot reach the broker at {self._endpoint}: {cause}")
            if cause != self._waiting_because:
                self._waiting_because = cause
                log.warning("waiting for the broker at %s: %s", self._endpoint, cause)
        if self._state is _State.UP:
            log.warning("lost the broker (%s); reconnecting", cause)
            if now - self._since > _STABLE_SECONDS:
                self._failures = 0
        elif (
            self._state in (_State.SUBSCRIBING, _State.PROBING)
            and not self._has_been_up
            and self._failures >= 4
        ):
            raise self._denied("keeps closing the connection once the fleet's topics are used")
        self._retry_at = now + backoff(self._failures)
        self._failures += 1
        self._enter(_State.DOWN, now)

    def _denied(self, how: str) -> PocketfedError:
        return PocketfedError(f"the broker at {self._endpoint} {how}; check its ACL, the fleet and the id")

    def _enter(self, state: _State, now: float) -> None:
        self._state, self._since, self.machine.is_connected = state, now, state is _State.UP

    def _disconnect(self) -> None:
        self._events.clear()
        if (connection := self._client.socket()) is not None:
            self._client.disconnect()
            self._unwatch(connection)
            connection.close()

    def _unwatch(self, connection: Any) -> None:
        if self._watched:
            self._selector.unregister(connection)
            self._watched = 0

    def _has_decrypted_bytes(self) -> bool:
        connection = self._client.socket()
        return isinstance(connection, ssl.SSLSocket) and connection.pending() > 0

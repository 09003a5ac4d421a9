"""The coordinator's side of one secure sum: it relays, adds up, and at the end removes the masks."""

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from pocketfed.core.arrays import Words
from pocketfed.core.errors import PeerError
from pocketfed.federated.secagg import crypto, formats
from pocketfed.federated.secagg.crypto import KeyPair, apply_masks, derive
from pocketfed.federated.secagg.formats import ENTRY_BYTES, KEY_BYTES, Step, pack_group, pieces


class SecAggServer:
    """For each step in turn: `questions`, then `take` for each answer that comes. Then `total`."""

    def __init__(self, client_keys: dict[str, bytes], *, terms: bytes, threshold: int, size: int) -> None:
        self._devices = sorted(client_keys)
        self._numbers = {device: number for number, device in enumerate(self._devices)}
        self._client_keys = [client_keys[device] for device in self._devices]
        self._threshold = threshold
        self._keys = KeyPair(crypto.new_secret())
        entries = b"".join(public_keys[:ENTRY_BYTES] for public_keys in self._client_keys)
        self._roster = threshold.to_bytes(2, "little") + self._keys.public + entries
        self._context = formats.context_of(terms, self._roster)
        self._sum: Words = np.zeros(size, np.uint32)
        self._answers: dict[Step, dict[int, list[bytes]]] = {step: {} for step in formats.STEPS}

    @property
    def summed(self) -> list[str]:
        return [self._devices[member] for member in self._done("mask")]

    def questions(self, step: Step) -> dict[str, bytes]:
        """What to send to each device that is still in."""
        earlier = formats.STEPS.index(step) - 1
        if earlier < 0:
            return dict.fromkeys(self._devices, self._roster)
        answers, group = self._answers[formats.STEPS[earlier]], self._done(formats.STEPS[earlier])
        # An answer has a piece for each member that it was addressed to, its sender aside.
        addressed = self._done("mask") if step == "reveal" else range(len(self._devices))
        places = {member: place for place, member in enumerate(addressed)}

        def relayed(member: int) -> list[bytes]:
            senders = () if step == "confirm" else (peer for peer in group if peer != member)
            return [answers[peer][places[member] - (member > peer)] for peer in senders]

        packed = pack_group(group, len(self._devices))
        return {self._devices[member]: b"".join([packed, *relayed(member)]) for member in group}

    def answer_bytes(self, step: Step) -> int:
        count, size = self._layout(step)
        return count * size + formats.TAG_BYTES * (step == "reveal")

    def take(self, step: Step, device: str, content: bytes) -> None:
        if step == "reveal":
            content = self._open(self._numbers[device], content)
        answer = pieces(content, *self._layout(step))
        if step == "mask":
            self._sum += np.frombuffer(answer.pop(), "<u4")
        self._answers[step][self._numbers[device]] = answer

    def total(self) -> Words:
        holders, summed = self._done("reveal")[: self._threshold], self._done("mask")
        if len(holders) < self._threshold:
            raise PeerError(f"{len(holders)} members' shares cannot remove the masks")
        weights, add, subtract = crypto.lagrange_weights(holders), list[bytes](), list[bytes]()
        for place, member in enumerate(self._done("share")):
            secret = crypto.recover([self._answers["reveal"][holder][place] for holder in holders], weights)
            public_keys = self._client_keys[member]
            if member in summed and formats.seed_hash(secret) == public_keys[ENTRY_BYTES:]:
                subtract.append(derive(secret, self._context))
            elif (
                member not in summed
                and (absent := KeyPair(secret)).public == public_keys[KEY_BYTES:ENTRY_BYTES]
            ):
                for peer in summed:  # The masks that it would have cancelled.
                    key = absent.agree(self._client_keys[peer][KEY_BYTES:ENTRY_BYTES], self._context)
                    (add if peer > member else subtract).append(key)
            else:
                raise PeerError(f"the shares of device {self._devices[member]}'s secret do not agree")
        total = self._sum.copy()
        apply_masks(total, add=add, subtract=subtract)
        return total

    def _open(self, member: int, box: bytes) -> bytes:
        seal = AESGCM(self._keys.agree(self._client_keys[member][:KEY_BYTES], self._context))
        try:
            return seal.decrypt(formats.nonce(2, member, 0), box, b"")
        except InvalidTag:
            raise PeerError("malformed: its shares do not open") from None

    def _done(self, step: Step) -> list[int]:
        return sorted(self._answers[step])

    def _layout(self, step: Step) -> tuple[int, int]:
        return {
            "share": (len(self._devices) - 1, formats.SEALED_BYTES),
            "mask": (1, self._sum.nbytes),
            "confirm": (len(self._answers["mask"]) - 1, formats.TAG_BYTES),
            "reveal": (len(self._answers["share"]), formats.SHARE_BYTES),
        }[step]

"""A device's side of one secure sum. It trusts nothing that the server says, and takes each step once."""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from pocketfed.core.arrays import Words
from pocketfed.core.errors import PeerError
from pocketfed.core.settings import MAX_SECURE_COHORT
from pocketfed.federated.secagg import crypto, formats
from pocketfed.federated.secagg.crypto import KeyPair, apply_masks, derive
from pocketfed.federated.secagg.formats import KEY_BYTES, SHARE_BYTES, Step, pack_group, pieces


class SecAggClient:
    """`terms` is whatever all members must have been told alike. No sum is of fewer than `least` of them."""

    def __init__(self, words: Words, *, terms: bytes, least: int) -> None:
        self._words, self._terms, self._least = words, terms, max(2, least)
        self._sealing, self._masking = KeyPair(crypto.new_secret()), KeyPair(crypto.new_secret())
        self._seed = crypto.new_secret()
        self._steps = iter(formats.STEPS)
        self._entry = self._sealing.public + self._masking.public
        self.public_keys = self._entry + formats.seed_hash(self._seed)

    def answer(self, step: Step, content: bytes) -> bytes:
        """After a PeerError, whose message says what was wrong, it answers nothing more."""
        steps, self._steps = self._steps, iter(())
        if step != next(steps, None):
            raise PeerError(f"the step {step!r} is out of turn")
        answer: bytes = getattr(self, f"_{step}")(content)
        self._steps = steps
        return answer

    def _share(self, roster: bytes) -> bytes:
        """For each peer, shares of our two secrets that only it can open."""
        header, entries = roster[: formats.ROSTER_HEADER_BYTES], roster[formats.ROSTER_HEADER_BYTES :]
        self._threshold, self._server_key = int.from_bytes(header[:2], "little"), header[2:]
        count = len(entries) // formats.ENTRY_BYTES
        self._roster = pieces(entries, count, formats.ENTRY_BYTES)
        if self._threshold < self._least:
            raise PeerError(f"a threshold of {self._threshold} is below this device's least, {self._least}")
        # With a majority as the threshold, no two groups can be told different stories.
        if not count / 2 < self._threshold <= count <= MAX_SECURE_COHORT:
            raise PeerError(f"a threshold of {self._threshold} does not suit {count} members")
        if self._entry not in self._roster or len(set(pieces(entries, 2 * count, KEY_BYTES))) != 2 * count:
            raise PeerError("the roster lacks this device's keys, or repeats a key")
        self._own, self._context = self._roster.index(self._entry), formats.context_of(self._terms, roster)
        self._seals = {
            peer: AESGCM(self._sealing.agree(entry[:KEY_BYTES], self._context))
            for peer, entry in enumerate(self._roster)
            if peer != self._own
        }
        dealt = [
            crypto.deal(s, members=count, threshold=self._threshold)
            for s in (self._seed, self._masking.secret)
        ]
        shares = [seed + key for seed, key in zip(*dealt, strict=True)]
        self._shares = {self._own: shares[self._own]}
        return b"".join(self._seal(0, peer, shares[peer]) for peer in self._seals)

    def _mask(self, content: bytes) -> bytes:
        """Our words, hidden by our own mask and by one for each peer whose shares came."""
        self._sharers, sealed = self._group(content, within=list(range(len(self._roster))))
        peers = self._others(self._sharers)
        for peer, box in zip(peers, pieces(sealed, len(peers), formats.SEALED_BYTES), strict=True):
            self._shares[peer] = self._open(0, peer, box)
        keys = {peer: self._masking.agree(self._roster[peer][KEY_BYTES:], self._context) for peer in peers}
        apply_masks(
            self._words,
            add=[derive(self._seed, self._context), *(keys[peer] for peer in peers if peer > self._own)],
            subtract=[keys[peer] for peer in peers if peer < self._own],
        )
        masked = self._words.astype("<u4", copy=False).tobytes()
        del self._words
        return masked

    def _confirm(self, content: bytes) -> bytes:
        """For each peer, proof of whose words we were told are in the sum."""
        self._summed, _ = self._group(content, within=self._sharers)
        self._view = b"".join(pack_group(group, len(self._roster)) for group in (self._sharers, self._summed))
        return b"".join(self._seal(1, peer, b"", self._view) for peer in self._others(self._summed))

    def _reveal(self, content: bytes) -> bytes:
        """Once enough were told the same: a share of each peer's seed or of its key, and never of both."""
        confirmed, proofs = self._group(content, within=self._summed)
        peers, summed = self._others(confirmed), set(self._summed)
        for peer, proof in zip(peers, pieces(proofs, len(peers), formats.TAG_BYTES), strict=True):
            self._open(1, peer, proof, self._view)
        shares = b"".join(
            self._shares[peer][:SHARE_BYTES] if peer in summed else self._shares[peer][SHARE_BYTES:]
            for peer in self._sharers
        )
        # Sealed, so that the broker cannot remove the masks too.
        seal = AESGCM(self._sealing.agree(self._server_key, self._context))
        return seal.encrypt(formats.nonce(2, self._own, 0), shares, b"")

    def _group(self, content: bytes, *, within: list[int]) -> tuple[list[int], bytes]:
        group, rest = formats.unpack_group(content, len(self._roster))
        if len(group) < self._threshold:
            raise PeerError(f"only {len(group)} members are left, below the threshold of {self._threshold}")
        if self._own not in group or not set(group) <= set(within):
            raise PeerError("the group leaves this device out, or brings back one that had left")
        return group, rest

    def _others(self, group: list[int]) -> list[int]:
        return [peer for peer in group if peer != self._own]

    def _seal(self, step: int, peer: int, secret: bytes, view: bytes = b"") -> bytes:
        return self._seals[peer].encrypt(formats.nonce(step, self._own, peer), secret, view)

    def _open(self, step: int, peer: int, box: bytes, view: bytes = b"") -> bytes:
        try:
            return self._seals[peer].decrypt(formats.nonce(step, peer, self._own), box, view)
        except InvalidTag:
            raise PeerError(f"member {peer} was told something else, or its message was altered") from None

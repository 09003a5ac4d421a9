"""The simulated clients: what each holds, computes and sends, and the bytes that it all takes."""

from collections.abc import Iterable, Iterator

from pocketfed.broker.protocol import traffic
from pocketfed.broker.protocol.traffic import Traffic
from pocketfed.core.arrays import Vector
from pocketfed.federated.compression.downloads import Downlink
from pocketfed.federated.compression.payload import decode_vector, exact_size
from pocketfed.federated.compression.uploads import encode_update
from pocketfed.federated.round_metrics import RoundCost
from pocketfed.federated.secagg.fixed_point import FixedPoint
from pocketfed.inputs.federation import Federation
from pocketfed.runtime.local_update import LocalUpdate, local_update
from pocketfed.runtime.offer import pack
from pocketfed.runtime.plan import Plan
from pocketfed.runtime.pool import RuntimePool
from pocketfed.runtime.signatures import Runtime


class Clients:
    def __init__(self, federation: Federation, plan: Plan, pool: RuntimePool) -> None:
        self._federation, self._plan, self._manifest, self._pool = federation, plan, plan.manifest, pool
        self._is_compressed = plan.manifest.settings.compression.level != "none"
        self._is_secure = plan.manifest.settings.privacy.secure_aggregation
        self._downlink = Downlink(plan.manifest)
        self._published: Vector | None = None
        self._holds: dict[str, str] = {}
        self._version = 0

    def publish(self, weights: Vector, *, final: bool = False) -> Vector:
        """Make `weights` the model that clients fetch, and return it as they will have it."""
        if not self._is_compressed:  # There is nothing to learn from encoding it.
            self._version += weights is not self._published
            self._published, self._model, self._id = weights, weights, str(self._version)
        elif final or weights is not self._published:
            self._downlink.publish(weights, final=final)
            self._published, self._model, self._id = (
                weights,
                self._downlink.model.weights,
                self._downlink.model.id,
            )
        return self._model

    def join(self, cost: RoundCost) -> None:
        offer, graph = pack(self._manifest, self._plan.model_graph)
        _charge(cost, [traffic.joining(len(offer), len(graph))] * len(self._federation.sizes))

    def train(
        self, clients: list[str], *, number: int, cohort: int
    ) -> Iterator[tuple[str, LocalUpdate, int]]:
        """Each client's update as the server decodes it, and the size of its payload."""
        manifest, sizes = self._manifest, self._federation.sizes

        def train(runtime: Runtime, client: str) -> tuple[str, LocalUpdate, int]:
            update = local_update(
                runtime,
                self._model,
                self._federation.client(client, manifest.model),
                manifest.settings.training,
                manifest.schema,
                client=client,
                round_number=number,
                on_progress=self._pool.stop_if_closing,
            )
            if self._is_secure or not self._is_compressed:
                return client, update, exact_size(manifest.model.size)
            payload = encode_update(update, manifest, cohort=cohort, client=client, round_number=number)
            return (
                client,
                LocalUpdate(decode_vector(payload, manifest.model), update.examples, update.loss),
                len(payload),
            )

        # The largest go first, so that no core is left working alone at the end.
        return self._pool.map(train, sorted(clients, key=sizes.__getitem__, reverse=True))

    def charge_training(self, cost: RoundCost, uploads: dict[str, int]) -> None:
        """`uploads` has every invited client, with 0 for those who sent nothing."""
        members, words = sum(map(bool, uploads.values())), FixedPoint.words_for(self._manifest.model.size)
        _charge(
            cost,
            (
                traffic.secure_training(download=download, members=members, words=words)
                if self._is_secure and upload
                else traffic.training(download=download, upload=upload)
                for upload, download in zip(uploads.values(), self._fetch(list(uploads)), strict=True)
            ),
        )

    def charge_scoring(self, cost: RoundCost, clients: list[str]) -> None:
        _charge(cost, (traffic.scoring(download=size) for size in self._fetch(clients)))

    def dismiss(self, cost: RoundCost, weights: Vector) -> None:
        self.publish(weights, final=True)
        _charge(
            cost, (traffic.finishing(download=size) for size in self._fetch(list(self._federation.sizes)))
        )

    def _fetch(self, clients: list[str]) -> list[int]:
        """The size of each client's download of the model."""
        held = [self._holds.get(client) for client in clients]
        self._holds.update(dict.fromkeys(clients, self._id))
        bases, downlink = list(set(held) - {self._id}), self._downlink
        if self._is_compressed:
            found = self._pool.map(lambda _, base: len(downlink.difference(base) or downlink.whole), bases)
        else:
            found = (exact_size(self._manifest.model.size) for _ in bases)
        sizes = dict(zip(bases, found, strict=True))
        return [sizes.get(base, 0) for base in held]


def _charge(cost: RoundCost, exchanges: Iterable[Traffic]) -> None:
    for exchange in exchanges:
        cost.bytes_up += exchange.up
        cost.bytes_down += exchange.down

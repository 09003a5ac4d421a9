"""A device's part in secure sums, and its owner's right to insist on them."""

import importlib.util
import logging
from typing import TYPE_CHECKING

from pocketfed.broker.protocol.messages import Task, secure_terms
from pocketfed.core.errors import PocketfedError, missing_install
from pocketfed.edge_client.plans import LoadedPlan
from pocketfed.federated.compression.downloads import Model
from pocketfed.federated.privacy.mechanism import Mechanism
from pocketfed.federated.secagg.fixed_point import FixedPoint
from pocketfed.federated.secagg.formats import Step
from pocketfed.runtime.local_update import LocalUpdate
from pocketfed.runtime.manifest import Manifest

if TYPE_CHECKING:
    from pocketfed.federated.secagg.client import Member

log = logging.getLogger("pocketfed")


class SecureSums:
    """With `least`, the device follows no plan without secure sums, and joins none of fewer devices."""

    def __init__(self, least: int | None) -> None:
        self._least = least
        self._member: Member | None = None

    def check(self, manifest: Manifest) -> None:
        if not manifest.settings.privacy.secure_aggregation:
            if self._least is not None:
                raise PocketfedError("it has no secure aggregation, which this device requires")
        elif importlib.util.find_spec("cryptography") is None:
            raise missing_install("secure aggregation", "privacy")

    def begin(self, update: LocalUpdate, task: Task, plan: LoadedPlan, model: Model) -> bytes:
        """Hold the update back, and return the keys that are all the coordinator gets for now."""
        from pocketfed.federated.secagg.client import Member

        if task.limit is None or task.cohort is None:
            raise PocketfedError("the task lacks the terms of a secure sum")
        coding = FixedPoint(task.limit, task.cohort)
        if plan.manifest.budget is None:
            words = coding.weighted(update)
        else:
            words = coding.bounded(Mechanism(plan.manifest, task.clip).contribution(update.delta))
        self._member = Member(words, terms=secure_terms(task, plan.ref, model), least=self._least or 0)
        return self._member.greeting

    def answer(self, step: Step, content: bytes, round_number: int) -> bytes:
        """Nothing, to decline."""
        try:
            if self._member is None:
                raise PocketfedError("this device has no sum under way")
            return self._member.answer(step, content)
        except PocketfedError as fault:
            log.warning("round %d: declined to go on with the secure sum: %s", round_number, fault)
            return b""

"""Following a run as it goes."""

from pocketfed.federated.round_metrics import RoundMetrics
from pocketfed.runtime.manifest import Manifest


class Observer:
    """Override what you need. An exception from any method stops the run, which can then be resumed."""

    def begin(self, manifest: Manifest, rounds_done: int) -> None:
        """Rounds are about to start, or to resume after `rounds_done`."""

    def activity(self, text: str) -> None:
        """What is being done, or waited for."""

    def round_done(self, metrics: RoundMetrics) -> None:
        """A round has been recorded."""

"""The ways to combine a cohort's updates."""

from pocketfed.federated.aggregator import Aggregator
from pocketfed.federated.aggregators.mean import MeanAggregator
from pocketfed.federated.aggregators.private import PrivateAggregator
from pocketfed.federated.aggregators.secure import PrivateSecureAggregator, SecureAggregator
from pocketfed.runtime.manifest import Manifest


def aggregator_for(manifest: Manifest) -> Aggregator:
    """The aggregator that a plan's settings ask for."""
    if manifest.settings.privacy.secure_aggregation:
        return PrivateSecureAggregator(manifest) if manifest.uses_dp else SecureAggregator(manifest)
    return PrivateAggregator(manifest) if manifest.uses_dp else MeanAggregator(manifest)

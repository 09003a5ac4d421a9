"""Federated learning that reaches real devices.

Each command of `pocketfed` is a function here. They load on first use, so a device imports little.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pocketfed.core.errors import DivergedError as DivergedError
    from pocketfed.core.errors import PocketfedError as PocketfedError
    from pocketfed.core.errors import ResourceError as ResourceError
    from pocketfed.core.experiment import Experiment as Experiment
    from pocketfed.core.experiment import read_experiment as read_experiment
    from pocketfed.federated.round_metrics import Observer as Observer
    from pocketfed.federated.round_metrics import RoundMetrics as RoundMetrics
    from pocketfed.federated.runs.folder import Run as Run
    from pocketfed.operations.demo import demo as demo
    from pocketfed.operations.device import device as device
    from pocketfed.operations.export import export as export
    from pocketfed.operations.init import init as init
    from pocketfed.operations.learning_process import learning_process as learning_process
    from pocketfed.operations.logins import add_devices as add_devices
    from pocketfed.operations.logins import init_broker as init_broker
    from pocketfed.operations.logins import revoke as revoke
    from pocketfed.operations.package import package as package
    from pocketfed.operations.paper import paper as paper
    from pocketfed.operations.predict import Prediction as Prediction
    from pocketfed.operations.predict import Predictor as Predictor
    from pocketfed.operations.predict import predict as predict
    from pocketfed.operations.rehearse import rehearse as rehearse
    from pocketfed.operations.report import report as report
    from pocketfed.operations.serve import serve as serve
    from pocketfed.operations.simulate import simulate as simulate
    from pocketfed.operations.split import split as split
    from pocketfed.operations.status import status as status
    from pocketfed.operations.sweep import sweep as sweep
    from pocketfed.sweeps.scheduler import SweepObserver as SweepObserver
    from pocketfed.tff_pipeline.tff_import import tff as tff

_OPERATIONS = (
    "demo device export init learning_process package paper predict rehearse report serve simulate split "
    "status sweep"
)
_HOMES = {name: f"operations.{name}" for name in _OPERATIONS.split()} | {
    **dict.fromkeys(("add_devices", "init_broker", "revoke"), "operations.logins"),
    **dict.fromkeys(("Prediction", "Predictor"), "operations.predict"),
    **dict.fromkeys(("DivergedError", "PocketfedError", "ResourceError"), "core.errors"),
    "Experiment": "core.experiment",
    "read_experiment": "core.experiment",
    "Run": "federated.runs.folder",
    "RoundMetrics": "federated.round_metrics",
    "Observer": "federated.round_metrics",
    "SweepObserver": "sweeps.scheduler",
}

if not TYPE_CHECKING:  # Hidden, so that type checkers still catch a mistyped name.
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name == "tff":  # Not in __all__, since `import *` has to work without TensorFlow.
            importlib.import_module(f"{__name__}.extras").require("workstation")
            return importlib.import_module(f"{__name__}.tff_pipeline.tff_import").tff
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__

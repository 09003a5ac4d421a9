"""Federated learning that reaches real devices.

Each command of `pocketfed` is a function here. They load on first use, so a device imports little.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pocketfed.cli import COMMANDS

if TYPE_CHECKING:
    from pocketfed.commands.broker import add_devices as add_devices
    from pocketfed.commands.broker import init_broker as init_broker
    from pocketfed.commands.broker import revoke as revoke
    from pocketfed.commands.compare import compare as compare
    from pocketfed.commands.demo import demo as demo
    from pocketfed.commands.device import device as device
    from pocketfed.commands.evaluate import evaluate as evaluate
    from pocketfed.commands.export import export as export
    from pocketfed.commands.gateway import gateway as gateway
    from pocketfed.commands.init import init as init
    from pocketfed.commands.package import package as package
    from pocketfed.commands.paper import paper as paper
    from pocketfed.commands.predict import Prediction as Prediction
    from pocketfed.commands.predict import Predictor as Predictor
    from pocketfed.commands.predict import predict as predict
    from pocketfed.commands.rehearse import rehearse as rehearse
    from pocketfed.commands.releases import releases as releases
    from pocketfed.commands.report import report as report
    from pocketfed.commands.rollback import rollback as rollback
    from pocketfed.commands.serve import serve as serve
    from pocketfed.commands.simulate import learning_process as learning_process
    from pocketfed.commands.simulate import simulate as simulate
    from pocketfed.commands.split import split as split
    from pocketfed.commands.status import status as status
    from pocketfed.commands.sweep import sweep as sweep
    from pocketfed.core.errors import DivergedError as DivergedError
    from pocketfed.core.errors import PocketfedError as PocketfedError
    from pocketfed.core.errors import ResourceError as ResourceError
    from pocketfed.core.experiment import Experiment as Experiment
    from pocketfed.core.experiment import read_experiment as read_experiment
    from pocketfed.embedding.device import BackgroundDevice as BackgroundDevice
    from pocketfed.federated.round_metrics import Observer as Observer
    from pocketfed.federated.round_metrics import RoundMetrics as RoundMetrics
    from pocketfed.federated.runs.folder import Run as Run
    from pocketfed.sweeps.scheduler import SweepObserver as SweepObserver
    from pocketfed.tff_pipeline.tff_import import tff as tff

_HOMES = {name: f"commands.{name}" for name in COMMANDS if name != "broker"} | {
    **dict.fromkeys(("add_devices", "init_broker", "revoke"), "commands.broker"),
    **dict.fromkeys(("Prediction", "Predictor"), "commands.predict"),
    **dict.fromkeys(("DivergedError", "PocketfedError", "ResourceError"), "core.errors"),
    **dict.fromkeys(("Experiment", "read_experiment"), "core.experiment"),
    "learning_process": "commands.simulate",
    "BackgroundDevice": "embedding.device",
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

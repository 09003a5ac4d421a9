"""The files and recordings on a phone, and how well its model does on them. None of this is sent."""

import contextlib
import itertools
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import write_atomically
from pocketfed.core.names import escaped
from pocketfed.edge_client.plans import LoadedPlan, TrainedModel
from pocketfed.federated.metrics import MetricSet
from pocketfed.federated.metrics.score import Score
from pocketfed.federated.metrics.summary import beside_baselines
from pocketfed.inputs.local import LocalData
from pocketfed.inputs.reading import FORMATS
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.signatures import Runtime

_RECORDING = ".motion.csv"


class OwnData:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.folder, self.examples = folder, LocalData(folder)

    def add(self, name: str, content: bytes) -> None:
        """A file takes the place of one with the same name."""
        with explained(f"cannot keep {name}"):
            if Path(name).suffix.lower() in FORMATS["images"].suffixes:
                raise PocketfedError("this page does not support photos")
            write_atomically(self.folder / Path(name).name.lstrip("."), content, durable=False)

    def add_recording(self, label: str, content: bytes) -> None:
        names = (f"{escaped(label)[:100]}-{number}{_RECORDING}" for number in itertools.count(1))
        self.add(next(name for name in names if not (self.folder / name).exists()), content)

    def remove(self, name: str) -> None:
        (self.folder / Path(name).name).unlink(missing_ok=True)

    def summary(self, manifest: Manifest | None) -> dict[str, Any]:
        """Lists the files, and says what the plan in `manifest` makes of them."""
        paths = sorted(self.folder.iterdir(), key=lambda path: path.stat().st_mtime_ns)
        summary: dict[str, Any] = {"files": [_described(path) for path in paths]}
        if manifest is None or not paths:
            return summary
        try:
            read = FORMATS[manifest.schema.kind].files(self.folder)
            split = self.examples.load(manifest.schema, manifest.model)
        except PocketfedError as fault:
            return summary | {"problem": self.without_folder(str(fault))}
        return summary | {
            "examples": len(split.train) + len(split.validation or ()),
            "omittedRows": split.omitted_rows,
            "omittedFiles": split.omitted_files + len(set(paths) - set(read)),
        }

    def score(self, model: TrainedModel, plan: LoadedPlan | None) -> dict[str, Any] | None:
        """The model's score on the validation rows or, if there are none, on those that it trains on."""
        manifest = model.manifest
        with contextlib.suppress(PocketfedError):  # `summary` says what is wrong with the data.
            split = self.examples.load(manifest.schema, manifest.model)
            is_loaded = plan is not None and plan.manifest.model_graph == manifest.model_graph
            runtime = plan.runtime if plan and is_loaded else Runtime(model.graph, manifest.model)
            score = Score.of(runtime, model.weights, split.validation or split.train, MetricSet.of(manifest))
            return {
                "accuracy": score.accuracy,
                "baseline": score.baselines.get("accuracy"),
                # Accuracy is all that an owner is shown only where models are judged by it.
                "figures": ""
                if score.headline == ("accuracy",)
                else beside_baselines(score.headline, score.figures, score.baselines),
                "count": len(split.validation or split.train),
                "isValidation": bool(split.validation),
            }
        return None

    def without_folder(self, message: str) -> str:
        """The folder's path means nothing to a phone's owner."""
        return message.replace(f"{self.folder}/", "").replace(str(self.folder), "your data")


def _described(path: Path) -> dict[str, Any]:
    is_recording = path.name.endswith(_RECORDING)
    label = unquote(path.name.rpartition("-")[0]) if is_recording else None
    return {"name": path.name, "bytes": path.stat().st_size, "label": label}

"""`pocketfed.init`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pocketfed.core.data_settings import DataSettings, DecimalMark
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import write_atomically
from pocketfed.starter.experiment_text import experiment_text
from pocketfed.starter.findings import examine
from pocketfed.starter.recipes import model_source


@dataclass(frozen=True)
class Starter:
    """The two files that `init` wrote, and sentences that say what it found in the data."""

    experiment: Path
    model: Path
    findings: tuple[str, ...]


def init(
    folder: str | Path,
    *,
    data: str | Path,
    label: str | None = None,
    client: str | None = None,
    per_client: bool = False,
    test_data: str | Path | None = None,
    drop: Sequence[str] = (),
    task: Literal["classification", "regression"] | None = None,
    decimal: DecimalMark | None = None,
) -> Starter:
    """Look at a sample of `data`, and write an experiment.toml and a model.py that suit it into `folder`.

    `data` is a table, an .npz file, a text, or a folder of such files or of images for each class. A table
    needs its `label` column, and may have a `client` column. With `per_client`, each entry of the folder
    `data` is one client's. `task` overrides the guess. Nothing is overwritten.
    """
    folder = Path(folder)
    experiment, model = folder / "experiment.toml", folder / "model.py"
    for path in experiment, model:
        if path.exists():
            raise PocketfedError(f"{path} already exists; choose another folder")
    settings = DataSettings(
        path=str(data),
        test_path=None if test_data is None else str(test_data),
        label=label,
        client=client,
        per_client=per_client,
        drop=tuple(drop),
        decimal=decimal,
    )
    findings = examine(settings, task)
    source, recipe = model_source(findings)
    with explained(f"cannot write to {folder}", UnicodeEncodeError):
        text = experiment_text(findings, recipe, folder).encode()
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(model, source.encode())
        write_atomically(experiment, text)
    return Starter(experiment, model, tuple(findings.sentences()))

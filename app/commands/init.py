"""Look at a sample of your data, say what it holds, and write DIR/experiment.toml and DIR/model.py for it.

The sample is a table, an .npz file, a text, or a folder: of such files, of WAV files, or of images per class.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pocketfed.cli.options import Argument, Option
from pocketfed.cli.progress import showing_notices
from pocketfed.core.data_settings import DataSettings, DateOrder, DecimalMark
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.file_options import LabelSource
from pocketfed.core.files import write_atomically
from pocketfed.core.records import with_values
from pocketfed.starter.experiment_text import experiment_text
from pocketfed.starter.findings import examine
from pocketfed.starter.photos import BackboneName, first_model


@dataclass(frozen=True)
class Starter:
    """The two files that `init` wrote, and sentences that say what it found in the data."""

    experiment: Path
    model: Path
    findings: tuple[str, ...]


def init(
    folder: Annotated[str | Path, Argument("DIR", "where to write the two files")],
    *,
    data: Annotated[str | Path, Option("PATH", "a file or a folder")],
    label: Annotated[str | None, Option("COLUMN", "the column of a table to predict")] = None,
    client: Annotated[str | None, Option("COLUMN", "the column that says whose row it is")] = None,
    per_client: Annotated[bool, Option("--per-client", "each entry of the folder is one client's")] = False,
    test_data: Annotated[str | Path | None, Option("PATH", "score on this, and hold no rows back")] = None,
    drop: Annotated[Sequence[str], Option("COLUMN", "a column to ignore (may be repeated)")] = (),
    task: Annotated[
        Literal["classification", "regression", "forecast", "anomaly"] | None,
        Option("{classification,regression,forecast,anomaly}", "in place of the guess"),
    ] = None,
    decimal: Annotated[DecimalMark | None, Option("MARK", "what marks decimals: . or ,")] = None,
    time: Annotated[
        Sequence[str], Option("COLUMN", "the column of timestamps (twice for a date and a time)")
    ] = (),
    date_order: Annotated[
        DateOrder | None, Option("{day-first,month-first}", "how to read a date such as 03/04/2026")
    ] = None,
    missing: Annotated[
        Sequence[str], Option("VALUE", "a marker for a missing cell, such as -200 (may be repeated)")
    ] = (),
    window: Annotated[
        int | None, Option("ROWS", "how many readings make one example; 1 for single rows")
    ] = None,
    horizon: Annotated[int | None, Option("ROWS", "how many readings ahead to forecast")] = None,
    label_from: Annotated[
        LabelSource | None, Option("{file,folder}", "take the label from each file's name, or its folder's")
    ] = None,
    name_pattern: Annotated[
        str | None, Option("PATTERN", "the parts of a file's name, such as {label}_{client}_*")
    ] = None,
    columns: Annotated[Sequence[str], Option("A,B,...", "the columns of a table with no header")] = (),
    encoding: Annotated[str | None, Option("NAME", "of text that is not UTF-8, such as cp1252")] = None,
    backbone: Annotated[
        BackboneName | None,
        Option("{mobilenet,resnet,none}", "the pretrained network for photos (default: mobilenet)"),
    ] = None,
) -> Starter:
    """Look at a sample of `data`, and write an experiment.toml and a model.py that suit it into `folder`.

    `data` is a table, an .npz file, a text, or a folder of such files or of images for each class. A table
    needs its `label` column, and may have a `client` column. With `per_client`, each entry of the folder
    `data` is one client's. `task` overrides the guess. Photos start from a pretrained `backbone`, unless it
    is "none". Nothing is overwritten.
    """
    folder = Path(folder)
    experiment, model = folder / "experiment.toml", folder / "model.py"
    for path in experiment, model:
        if path.exists():
            raise PocketfedError(f"{path} already exists; choose another folder")
    listed = columns if isinstance(columns, str) else ",".join(columns)
    settings = DataSettings(
        path=str(data),
        test_path=None if test_data is None else str(test_data),
        label=label,
        client=client,
        per_client=per_client,
        drop=tuple(drop),
        decimal=decimal,
        label_from=label_from or ("file" if "{label}" in (name_pattern or "") else None),
        name_pattern=name_pattern,
        columns=tuple(name.strip() for name in listed.split(",") if listed),
        encoding=encoding,
        time=time if isinstance(time, str) else time[0] if len(time) == 1 else tuple(time),
        date_order=date_order,
        missing=(missing,) if isinstance(missing, str) else tuple(map(str, missing)),
    )
    if horizon is not None and task in (None, "forecast"):
        settings, task = with_values(settings, {"horizon": horizon}), "forecast"
    elif horizon is not None or task == "forecast":
        raise PocketfedError("--task forecast and --horizon ROWS go together")
    if window is not None and (window != 1 or task == "forecast"):
        settings = with_values(settings, {"window": window})
    findings = examine(settings, task, single_rows=window == 1)
    findings, source, recipe = first_model(findings, backbone)
    with explained(f"cannot write to {folder}", UnicodeEncodeError):
        text = experiment_text(findings, recipe, folder).encode()
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(model, source.encode())
        write_atomically(experiment, text)
    return Starter(experiment, model, tuple(findings.sentences()))


def main(folder: Path, **options: Any) -> None:
    with showing_notices():
        starter = init(folder, **options)
    print(*starter.findings, sep="\n")
    print(f"Wrote {starter.experiment} and {starter.model}. Next:")
    command = ["pocketfed", "simulate", str(starter.experiment), "--out", str(folder / "simulation")]
    print(f"  {shlex.join(command)}")

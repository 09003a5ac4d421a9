"""Explains the faults of fetching a pretrained backbone, which KerasHub's own messages blame on its name."""

import re

_FROM_SCRATCH = "`pocketfed init --backbone none` writes a model that needs no download"


def pretrained_fault(error: BaseException) -> str | None:
    """What went wrong and what to do, or None if `error` is about something else."""
    if isinstance(error, ModuleNotFoundError) and error.name == "keras_hub":
        return "KerasHub is not installed; run `python scripts/install.py` again"
    # KerasHub says the same without a network as it does of a file that is not there.
    missing = r"Preset (hf://\S+) has no config\.json|doesn't exist in preset directory `(hf://\S+)`"
    if found := re.search(missing, str(error)):
        return (
            f"cannot download {found[1] or found[2]}; check the name, and connect to Hugging Face once, "
            f"after which the weights are kept ({_FROM_SCRATCH})"
        )
    return None

"""What is left out of one data file, and why."""

import logging
from dataclasses import dataclass, field

from pocketfed.core.errors import PocketfedError

log = logging.getLogger(__name__)

_MOST_NAMED_FAULTS = 5


@dataclass
class Omissions:
    """Damage is an error unless `tolerant`, as on a device, where nobody is at hand to mend a file."""

    tolerant: bool = False
    damaged_rows: int = 0
    first_fault: str = ""
    # By topic, so that a device which reads a growing file again can tell what it has said already.
    remarks: dict[str, str] = field(default_factory=dict)

    def damage(self, fault: str, rows: int = 1, *, topic: str = "") -> None:
        if not self.tolerant:
            raise PocketfedError(fault)
        if self.damaged_rows < _MOST_NAMED_FAULTS:
            others = f", with {rows - 1:,} more like it" if rows > 1 else ""
            self.remark(f"{fault}; left out{others}", topic=topic or fault)
        self.damaged_rows += rows
        self.first_fault = self.first_fault or fault

    def remark(self, text: str, *, topic: str = "") -> None:
        self.remarks[topic or text] = text

    def warn(self, source: object) -> None:
        for remark in self.remarks.values():
            log.warning("%s: %s", source, remark)

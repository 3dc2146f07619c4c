"""How a label is written in a sheet's cell, so that it reads back as itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from acclimate.data.labels import Codec, Remembered, numerals
from acclimate.data.lists import typed
from acclimate.data.one_class import OneClass
from acclimate.data.text import as_text
from acclimate.evaluation.disputes import ANSWERS
from acclimate.support.errors import InputError
from acclimate.tasks.codecs import NONE

# A name that stays one name in a list of several.
LISTABLE = re.compile(r"[^\W\d_]([^;,|\[\]]*\w)?")


@dataclass(frozen=True)
class Spelling:
    """How labels are written in a sheet's cells. The page's script writes them in the same way, from these fields."""

    codec: Codec
    classes: Sequence[str]
    remembered: Remembered  # the model's readings
    cells: Sequence[str]  # what stands for each class
    flags: bool = False  # whether several classes are written as a 0 or 1 for each, and not by name

    @classmethod
    def of(cls, codec: Codec, classes: Sequence[str], remembered: Remembered) -> "Spelling":
        """Return a spelling by class name, or by number or 0/1 flags if a name would not read back correctly."""
        names = [" ".join(name.split()) for name in classes]
        by_name = cls(codec, classes, remembered, names)
        if codec.form == "numbers":
            return by_name
        if codec.form == "many":
            listable = all(LISTABLE.fullmatch(name) and name.casefold() != NONE for name in names)
            if listable and by_name._reads_back(torch.eye(len(classes))):
                return by_name
            return cls(codec, classes, remembered, names, flags=True)
        for spelling in (by_name, cls(codec, classes, remembered, numerals(len(classes)))):
            if spelling._reads_back(torch.arange(len(classes))):
                return spelling
        raise InputError("A sheet cannot tell the model's classes apart. Give them distinct names with --classes.")

    @classmethod
    def yes_or_no(cls) -> "Spelling":
        return cls(OneClass(), ANSWERS, None, ANSWERS)

    def _reads_back(self, labels: Tensor) -> bool:
        try:
            return torch.equal(self._read([as_text(cell) for cell in self.cells], "the classes"), labels)
        except InputError:
            return False

    def _read(self, cells: Sequence[str], where: str) -> Tensor:
        return self.codec.encode([typed(cell) for cell in cells], self.classes, where, self.remembered)

    def respell(self, cells: Sequence[str], where: str) -> list[str]:
        """Parse typed cells as `--labels` does, and return them in this spelling. Cells without a label are empty."""
        if not any(cells):
            return list(cells)
        return [self._spell(label, where) for label in self._read(cells, where)]

    def _spell(self, label: Tensor, where: str) -> str:
        missing = label.isnan() | (label == self.codec.blank)
        if missing.all():
            return ""
        if missing.any():
            raise InputError(f"{where}: a label has values for only some outputs. Complete it, or empty it.")
        if self.codec.form == "one":
            return self.cells[int(label)]
        if self.codec.form == "many" and not self.flags:
            return ";".join(self.cells[position] for position in label.nonzero().flatten().tolist()) or NONE
        return ";".join(np.format_float_positional(value, trim="-") for value in label.numpy().ravel())

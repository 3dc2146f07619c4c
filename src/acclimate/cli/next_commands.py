"""The commands that a summary suggests, spelt out with the user's own arguments."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from acclimate.cli import options as o
from acclimate.support import MAX_COUNT

if TYPE_CHECKING:
    from acclimate import Adaptable, Adaptation, Comparison

FIRST_COUNT = 60


@dataclass
class NextCommands:
    model: "Adaptable"
    inputs: o.LabelledInputs
    gate: o.Gate
    seed: int | None

    def after_adapting(self, result: "Adaptation", out: Path) -> list[str]:
        """Return the commands to run after `adapt`: `label`, then `compare` or `adapt`. The list may be empty."""
        if result.comparison:
            return self.to_settle(result.comparison, out)
        if result.before.metrics or result.verdict is None:
            return []
        measures = result.verdict == "unsure"
        sheet, answers = self._files(asks=measures)
        if measures:
            adapter = "--adapter", out
            return [self._line("label", *adapter, "--out", sheet), self._line("compare", *adapter, *answers)]
        label = self._line("label", "--count", FIRST_COUNT, "--out", sheet)
        return [label, self._line("adapt", *answers, "--require", "helped", "--out", out)]

    def to_settle(self, result: "Comparison", adapter: Path) -> list[str]:
        """Return the `label` and `compare` commands for another round, or none if more labels cannot help."""
        best = result.best
        short = [floor for floor in best.floors if not floor.met]
        if result.met or best.verdict == "hurt" or best.objections() or not all(floor.is_open for floor in short):
            return []
        if short and result.labelled < result.images - best.left_out:
            wanted = ["--random", "--count", min(MAX_COUNT, max(100, 3 * result.labelled))]
        elif best.verdict == "unsure" and best.labelled < best.disagreements:
            # Ask for extra: the user may stop early, and a third round is costly.
            more = max(20, 2 * (best.more_labels or best.labelled))
            wanted = ["--count", min(MAX_COUNT, best.labelled + best.skipped + more)]
        else:
            return []
        sheet, answers = self._files(asks=not short and not best.scores)
        earlier = self.inputs.reading.labels
        if earlier and earlier.suffix.lower() in (".csv", ".tsv") and answers[-1] == "labels.csv":
            wanted += ["--labels", earlier]
            sheet, answers = ("more.csv", ["--labels", "more.csv"]) if sheet == "labels.csv" else (sheet, answers)
        elif sheet.endswith(".zip"):
            sheet = "more-to-label.zip"
        selection = o.flags(o.Gate(against=self.gate.against, group=self.gate.group), o.Gate)
        required = o.flags(replace(self.gate, random=False), o.Gate)
        return [
            self._line("label", "--adapter", adapter, *wanted, *selection, "--out", sheet),
            self._line("compare", "--adapter", adapter, *answers, *required),
        ]

    def _files(self, asks: bool) -> tuple[str, list[str]]:
        """Return the file for `label` to write, and the flags that give its labels. `asks` allows a page on boxes."""
        task = self.model.task
        if task.annotations.labelling and not asks:
            return "to-label.zip", ["--labels", "export"]
        if task.annotations.labelling or (task.codec.form and self.model.preprocessing):
            return "label.html", ["--labels", "labels.csv"]
        if task.codec.form:
            return "labels.csv", ["--labels", "labels.csv"]
        masks = self.inputs.reading.masks
        return "to-label.csv", ["--masks", masks] if masks else list(task.annotations.example)

    def _line(self, command: str, *words: object) -> str:
        inputs = self.inputs
        reading = replace(inputs.reading, masks=None) if "--masks" in words else inputs.reading
        flags = [*o.flags(reading, o.Reading), *o.flags(inputs.network, o.ModelNetwork)]
        seed = ["--seed", str(self.seed)] if self.seed else []
        return shlex.join(["acclimate", command, inputs.model, inputs.data, *flags, *seed, *map(str, words)])

"""From records to matrices and correlations."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from acclimate.methods import METHODS
from acclimate.studies.records import REFERENCE, SOURCE_ONLY, SUPERVISED, Grid, Manifest, Record

ABOVE, BELOW, BOTH = "above the diagonal", "below the diagonal", "off the diagonal"
ORDER = [SOURCE_ONLY, *METHODS]


class Correlation(NamedTuple):
    angles: np.ndarray
    accuracies: np.ndarray
    pearson: float  # NaN where there are too few cells, or nothing varies
    spearman: float


class Runs(list[Record]):
    """One cell's records, one for each seed. It is empty if the cell was not run."""

    @property
    def accuracy(self) -> float:
        """The mean accuracy in percent, or NaN."""
        return _mean([100 * record.accuracy for record in self])

    @property
    def text(self) -> str:
        """The mean accuracy, with the sample standard deviation if there are several seeds."""
        spread = f" ± {np.std([100 * record.accuracy for record in self], ddof=1):.1f}" if len(self) > 1 else ""
        return f"{self.accuracy:.1f}{spread}" if self else "–"


class Results:
    """One grid of a matrix study. Rows are the adapted domain, columns the tested one."""

    def __init__(self, grid: Grid, records: Sequence[Record]) -> None:
        self.grid = grid
        self._cells: dict[tuple[str, str, str, str], Runs] = defaultdict(Runs)
        for r in records:
            if r.grid == grid.name:
                self._cells[r.adapted, r.tested, r.method, r.statistics].append(r)
        self.parts = list(dict.fromkeys(p for cell in self._cells.values() for p in cell[0].angles))

    def find(self, adapted: str, tested: str, method: str = SUPERVISED, statistics: str = "stored") -> Runs:
        return self._cells[adapted, tested, method, statistics]

    def accuracies(self, statistics: str = "stored") -> np.ndarray:
        names = self.grid.domains
        return np.array([[self.find(i, j, statistics=statistics).accuracy for j in names] for i in names])

    def angles(self, part: str) -> np.ndarray:
        names = self.grid.domains
        return np.array([[_mean([r.angles.get(part) for r in self.find(i, j)]) for j in names] for i in names])

    def correlation(self, part: str, cells: str, statistics: str = "stored", relative: bool = False) -> Correlation:
        """Correlate a part's angle with accuracy, over the cells ABOVE (j > i), BELOW or on BOTH sides.

        `relative` subtracts the accuracy of the tested domain's own adapter, and so how hard that domain is.
        """
        angles = self.angles(part)
        accuracies = self.accuracies(statistics)
        accuracies = accuracies - accuracies.diagonal() if relative else accuracies
        i, j = np.indices(angles.shape)
        chosen = {ABOVE: j > i, BELOW: j < i, BOTH: j != i}[cells] & np.isfinite(angles + accuracies)
        x, y = angles[chosen], accuracies[chosen]
        if len(x) < 3 or np.ptp(x) == 0 or np.ptp(y) == 0:
            return Correlation(x, y, np.nan, np.nan)
        return Correlation(x, y, float(stats.pearsonr(x, y).statistic), float(stats.spearmanr(x, y).statistic))


class TaskResults:
    """The records of one task of a trial study, found by method, backbone, kind and variant."""

    def __init__(self, grid: Grid, records: Sequence[Record]) -> None:
        self.grid = grid
        self.records = [record for record in records if record.grid == grid.name]
        # Processes finish in any order.
        self.records.sort(key=lambda r: (ORDER.index(r.method), r.backbone != "joint", r.kind, r.bytes, r.seed))
        self.methods = list(dict.fromkeys(record.method for record in self.records))

    def find(self, method: str, backbone: str = "frozen", kind: str = "norm", variant: str = "") -> Runs:
        key = (method, backbone, kind, variant)
        return Runs(r for r in self.records if (r.method, r.backbone, r.kind, r.variant) == key)


def matrices(manifest: Manifest, records: Sequence[Record]) -> tuple[list[Results], dict[str, float]]:
    """The study's own grids, and the adapted accuracy on each target of the reference grid."""
    every = {grid.name: Results(grid, records) for grid in manifest.grids}
    reference = every.pop(REFERENCE, None)
    scores = {name: reference.find(name, name).accuracy for name in reference.grid.targets} if reference else {}
    return list(every.values()), scores


def paired_lead(first: Sequence[float], second: Sequence[float]) -> str:
    """The mean difference between runs of the same seeds, with its 95 % t interval if there are several."""
    if len(first) < 2:
        return f"{first[0] - second[0]:+.1f}" if len(first) else "–"
    gaps = np.subtract(first, second)
    reach = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)
    return f"{gaps.mean():+.1f} ({gaps.mean() - reach:+.1f} to {gaps.mean() + reach:+.1f})"


def coefficient(value: float) -> str:
    return "–" if np.isnan(value) else f"{value:+.2f}"


def _mean(values: Sequence[float | None]) -> float:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else np.nan

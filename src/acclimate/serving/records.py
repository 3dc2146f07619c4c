"""What the server remembers of a domain's requests. None of it grows with their number, or with the classes."""

from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass, field, replace

from acclimate.model import Adaptable, Domain
from acclimate.shift.drift import LEAST_IMAGES, Sample, departure

WINDOW = 200  # the latest images of a domain, on which its drift is measured
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
MOST_LABELS = 20  # that are counted by name
OTHERS = "(others)"


class Window:
    def __init__(self) -> None:
        self._rows: deque[bytes] = deque(maxlen=WINDOW)
        self._scored: tuple[Domain | None, deque[bytes], dict[str, float]] = (None, deque(), {})

    def add(self, row: bytes) -> None:
        self._rows.append(row)

    def scores(self, model: Adaptable, domain: Domain) -> dict[str, float]:
        """Return the window's drift scores. They are cached, as most domains see nothing new between two scrapes."""
        rows = self._rows.copy()
        if self._scored[:2] != (domain, rows):
            sample = Sample.from_rows(list(rows))
            scores = departure(model, domain, sample) if len(sample.traits) >= LEAST_IMAGES else {}
            self._scored = (domain, rows, scores)
        return self._scored[2]


@dataclass
class Latencies:
    buckets: list[int] = field(default_factory=lambda: [0] * (len(SECONDS) + 1))
    total: float = 0.0

    def add(self, seconds: float) -> None:
        self.buckets[bisect_left(SECONDS, seconds)] += 1
        self.total += seconds


@dataclass(frozen=True)
class Tally:
    statuses: Counter[int] = field(default_factory=Counter)
    latencies: Latencies = field(default_factory=Latencies)
    labels: Counter[str] = field(default_factory=Counter)

    def add_label(self, label: str) -> None:
        """Count a predicted label. The first `MOST_LABELS`, mostly the commonest, get their own counters."""
        has_room = label in self.labels or len(self.labels) < MOST_LABELS
        self.labels[label if has_room else OTHERS] += 1

    def without_labels(self) -> "Tally":
        """Return a copy without the label counts, for a new adapter that may predict other classes."""
        return replace(self, labels=Counter())

"""What the server remembers of a domain's requests. None of it grows with their number, or with the classes."""

from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass, field

from acclimate.model import Adaptable, Domain
from acclimate.shift.drift import LEAST_IMAGES, Sample, departure

WINDOW = 200  # the latest images of a domain, on which its drift is measured
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
MAX_LABELS = 20  # that are counted by name
OTHERS = "(others)"


class Window:
    """What one version of an adapter has seen: the drift statistics of its latest images, and its predicted labels."""

    def __init__(self) -> None:
        self.rows: deque[bytes] = deque(maxlen=WINDOW)
        self.labels: Counter[str] = Counter()
        self._scored: tuple[Domain | None, deque[bytes], dict[str, float]] = (None, deque(), {})

    def add_label(self, label: str) -> None:
        """Count a predicted label. The first `MAX_LABELS`, mostly the commonest, get their own counters."""
        has_room = label in self.labels or len(self.labels) < MAX_LABELS
        self.labels[label if has_room else OTHERS] += 1

    def scores(self, model: Adaptable, domain: Domain) -> dict[str, float]:
        """Return the window's drift scores. They are cached, as most domains see nothing new between two scrapes."""
        rows = self.rows.copy()
        if self._scored[:2] != (domain, rows):
            sample = Sample.from_rows(list(rows))
            scores = departure(model, domain, sample) if len(sample.traits) >= LEAST_IMAGES else {}
            self._scored = (domain, rows, scores)
        return self._scored[2]


@dataclass
class Counters:
    """A domain's requests by status, and the histogram of their latencies. They outlast a change of adapter."""

    statuses: Counter[int] = field(default_factory=Counter)
    buckets: list[int] = field(default_factory=lambda: [0] * (len(SECONDS) + 1))
    seconds: float = 0.0  # the sum of the latencies

    def add_latency(self, seconds: float) -> None:
        self.buckets[bisect_left(SECONDS, seconds)] += 1
        self.seconds += seconds

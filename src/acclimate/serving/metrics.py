"""Prometheus metrics. Their labels come from the folder and the model only, so no client can add a series."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import accumulate

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from acclimate.model import AUTO
from acclimate.serving.batching import Batcher
from acclimate.serving.fleet import Fleet, log
from acclimate.serving.records import SECONDS, Counters

BOUNDS = [*map(floatToGoString, SECONDS), "+Inf"]

WATCHED = (200, 400, 500, 503)  # counted from 0, since `rate` misses the first request of a series that starts at 1


class Metrics(Collector):
    """Builds each scrape from the domains served at that moment, so a removed domain leaves no series behind."""

    def __init__(self, fleet: Fleet, batchers: Sequence[Batcher]) -> None:
        # Drift needs these. Importing them at the first scrape would hold up every request for a second.
        for module in ("scipy.optimize", "scipy.stats"):
            import_module(module)
        self.unnamed = Counters()  # requests for no known domain
        self.routed = Counters()  # requests for "auto" that failed, or held several images
        self._fleet = fleet
        self._batchers = batchers
        self._process = ProcessCollector(registry=None)

    def collect(self) -> Iterator[Metric]:
        yield from self._process.collect()
        yield from self._requests()
        yield from self._domains()
        batches = sum(batcher.batches for batcher in self._batchers)
        yield CounterMetricFamily("acclimate_batches", "Passes through the network.", batches)
        yield CounterMetricFamily("acclimate_refused_files", "Files that could not be deployed.", self._fleet.refused)
        yield GaugeMetricFamily("acclimate_failing_files", "Files that are refused now.", self._fleet.failing)

    def _requests(self) -> list[Metric]:
        requests = CounterMetricFamily("acclimate_requests", "Requests.", labels=["domain", "status"])
        seconds = HistogramMetricFamily("acclimate_latency_seconds", "From arrival to answer.", labels=["domain"])
        served = {name: deployed.counters for name, deployed in self._fleet.now.deployed.items()}
        for name, counters in (served | {"": self.unnamed, AUTO: self.routed}).items():
            # Copies, as requests go on meanwhile.
            statuses = dict.fromkeys(WATCHED if name in served else (), 0) | dict(counters.statuses)
            for status, count in statuses.items():
                requests.add_metric([name, str(status)], count)
            if any(buckets := [*counters.buckets]):
                seconds.add_metric([name], list(zip(BOUNDS, accumulate(buckets), strict=True)), counters.seconds)
        return [requests, seconds]

    def _domains(self) -> list[Metric]:
        labels = CounterMetricFamily("acclimate_predictions", "Answers of each class.", labels=["domain", "label"])
        adapters = GaugeMetricFamily("acclimate_adapter", "What is served.", labels=["domain", "digest"])
        drift = GaugeMetricFamily(
            "acclimate_drift_score", "Over the latest images; above 1 is drift.", labels=["domain", "cause"]
        )
        for name, deployed in self._fleet.now.deployed.items():
            adapters.add_metric([name, deployed.digest], 1)
            for label, count in dict(deployed.window.labels).items():
                labels.add_metric([name, label], count)
            try:
                for cause, score in deployed.window.scores(self._fleet.model, deployed.domain).items():
                    drift.add_metric([name, cause], score)
            except Exception as error:  # one domain must not hide the others
                log.warning("Cannot measure the drift of '%s': %r", name, error)
        return [labels, adapters, drift]

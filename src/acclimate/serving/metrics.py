"""What Prometheus is told. Labels come from the folder and the model only, so no client can add a series."""

from collections.abc import Iterator

import torch
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from acclimate.serving.batching import Batcher
from acclimate.serving.fleet import Fleet
from acclimate.shift.drift import LEAST_IMAGES, departure

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class Metrics(Collector):
    def __init__(self, fleet: Fleet, batcher: Batcher) -> None:
        self._fleet, self._batcher, self._registry = fleet, batcher, CollectorRegistry()
        self.requests = Counter("acclimate_requests", "Requests.", ["domain", "status"], registry=self._registry)
        self.seconds = Histogram(
            "acclimate_latency_seconds", "From arrival to answer.", ["domain"], buckets=SECONDS, registry=self._registry
        )
        self.answers = Counter(
            "acclimate_predictions", "Answers of each class.", ["domain", "label"], registry=self._registry
        )
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        adapters = GaugeMetricFamily("acclimate_adapter", "What is served.", labels=["domain", "digest"])
        drift = GaugeMetricFamily(
            "acclimate_drift_score", "Over the latest images; above 1 is drift.", labels=["domain", "cause"]
        )
        for name, deployed in self._fleet.deployed.items():
            adapters.add_metric([name, deployed.digest], 1)
            if len(window := deployed.window.copy()) >= LEAST_IMAGES:
                values, groups = (torch.tensor(part) for part in zip(*window, strict=True))
                for cause, score in departure(deployed.domain, values.double(), groups).items():
                    drift.add_metric([name, cause], score)
        yield from (adapters, drift)
        yield CounterMetricFamily("acclimate_batches", "Passes through the network.", self._batcher.batches)
        yield CounterMetricFamily("acclimate_refused_files", "Files that could not be deployed.", self._fleet.refused)

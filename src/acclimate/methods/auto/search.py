"""What `auto`'s candidates share: the images that they are scored on, the base's view of those, and their forecasts."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.adapters import Adapter
from acclimate.backbones.outputs import Outputs
from acclimate.data.images import Images
from acclimate.engine.inference import measure
from acclimate.engine.runtime import Network
from acclimate.evaluation.gain import gain_at_one_look
from acclimate.evaluation.observation import Observation
from acclimate.methods.auto import scores
from acclimate.methods.auto.candidate import Candidate, Kind
from acclimate.methods.auto.rule import Forecast, fitted_rule, merit, select
from acclimate.methods.site import Fitted, Site
from acclimate.model import Domain
from acclimate.objectives import Objective
from acclimate.shift.alignment import Reference, align, as_stored, mean_shift, under_mix
from acclimate.shift.profiling import measure_profile
from acclimate.summaries.profile import Profile
from acclimate.support import SOURCE, parallel
from acclimate.support.seeds import seeded
from acclimate.tasks.base import Net

SAMPLE = 512, 192  # images, for a cheap and for a costly network; moments and scores settle well before that
WARPED = 256, 24
WITNESS = "statistics of the first layer"  # it assumes the least about the class mix, so it can second the others
THUMBNAIL = 12  # pixels a side
SHIFTED = 0.08  # deviations: above what an unshifted site reaches, and below any shift that costs much

_watched: ContextVar[list["Search"] | None] = ContextVar("searches", default=None)


@contextmanager
def watching() -> Iterator[list["Search"]]:
    """Collects the searches that run meanwhile, so that a benchmark can score every candidate afterwards."""
    searches: list[Search] = []
    token = _watched.set(searches)
    try:
        yield searches
    finally:
        _watched.reset(token)


class Search:
    """`images` are the site's, those with labels first. Every candidate is seen on the first few, the `sample`."""

    def __init__(self, site: Site) -> None:
        self.site = replace(site, monitor=None)
        self.model = site.model
        shuffled = site.images.shuffled(site.given.seed)
        self.images = shuffled[(~shuffled.known).long().argsort(stable=True)]
        self.labelled = self.images.labelled()
        self.sample = self.images.covering(max(self.model.budget.images(*SAMPLE), len(self.labelled)))
        self.candidates: dict[str, Candidate] = {}
        self.scores: dict[str, dict[str, float]] = {}
        self.forecasts: dict[str, Forecast] = {}
        self.features: dict[int, Tensor] = {}  # of more images than the sample, by the id of the sample's
        self.lost: set[int] = set()  # the classes for whose sake candidates were refused
        self._runs = 0
        self.profile: Profile | None = None
        if stored := self.model.domain(SOURCE).profile:
            self.profile = Profile.restored(stored)
        elif site.source is not None:
            self.profile = measure_profile(self.model, site.source, site.runtime, site.given.seed)
        self.base = self.look("unchanged", site.unchanged())
        self.add(self.base)
        self.shifted = self._is_shifted()
        if (searches := _watched.get()) is not None:
            searches.append(self)

    @property
    def has_basis(self) -> bool:
        """Whether an image has one class, as the rule was fitted. Elsewhere `merit` ranks, and promises nothing."""
        return self.base.seen.decides and self.base.seen.decisions.per_image == 1

    @property
    def finds_things(self) -> bool:
        return "objects" in self.scores[self.base.name]

    @property
    def costly(self) -> bool:
        return self.model.pretrained or self.model.budget.costly

    def leader(self, probes: bool = False) -> Candidate:
        """Where to go on from: the highest middle, whatever its risk."""
        forecasts = self._open(probes)
        return self.candidates[max(forecasts, key=lambda name: forecasts[name].middle)]

    def choice(self, probes: bool = False) -> Candidate:
        return self.candidates[select(self._open(probes))]

    def _open(self, probes: bool) -> dict[str, Forecast]:
        real = {name for name, candidate in self.candidates.items() if candidate.adapter is not None}
        return {name: forecast for name, forecast in self.forecasts.items() if probes or name in real}

    def add(self, candidate: Candidate) -> None:
        """Score it, forecast its gain, and let the labels, if there are any, update that."""
        self.candidates[candidate.name] = candidate
        self.scores[candidate.name] = self._scores_of(candidate)
        if self.has_basis:
            forecast = fitted_rule().forecast(self.scores[candidate.name])
        else:
            rank = merit(self.scores[candidate.name], self.finds_things)
            forecast = Forecast.normal(0.0 if candidate is self.base else rank, 0.0)
        if candidate is not self.base and (before := self.base.seen.stats) and (after := candidate.seen.stats):
            measured = Forecast.measured(*gain_at_one_look(self.model.task, before, after))
            if self.finds_things and min(forecast.middle, measured.middle) > 0:
                measured = measured._replace(low=max(measured.low, 0.0))  # steadiness and the labels agree
            forecast = forecast.updated(measured) if self.has_basis else measured
            if self.loses_a_class(candidate):
                forecast = Forecast(-math.inf, min(forecast.middle, 0.0), forecast.high)
        agreed = torch.tensor(forecast, dtype=torch.float64)
        parallel.follow_leader([agreed])  # all processes must come to the same choices
        self.forecasts[candidate.name] = Forecast(*agreed.tolist())

    def loses_a_class(self, candidate: Candidate) -> bool:
        """A rare class hardly counts in the errors of a few labelled images, so the others must guard it."""
        before, after = (own.seen.outputs.logits for own in (self.base, candidate))
        lost = self.model.task.lost_classes(before, after, self.labelled.labels)
        self.lost.update(lost)
        return bool(lost)

    def reference(self, like: Candidate | None = None) -> Reference:
        """The source's moments under the mix that a candidate predicts, or else under its own."""
        if self.profile is None:
            return as_stored(self.model.net)
        return under_mix(self.profile, self.profile.shares if like is None else self.mix_under(like))

    def mix_under(self, candidate: Candidate) -> Tensor:
        """The share of each of the profile's groups."""
        assert self.profile is not None
        seen = candidate.seen
        if seen.decides:
            return self.profile.mix_of(seen.decisions.probabilities, seen.decisions.features)
        return self.profile.mix_of(seen.predictions, seen.outputs.features)

    def look(
        self,
        name: str,
        start: Adapter,
        kinds: Collection[Kind] = (),
        moving: Reference | None = None,
        sample: Images | None = None,
    ) -> Candidate:
        """One pass over the sample. On the way, the layers in `moving` are aligned with those moments of the source."""
        sample = self.sample if sample is None else sample
        moving = moving or {}
        adapter, outputs, moments = align(self.model, start, sample, moving, moving.keys(), self.site.runtime)
        self.model.put(self.site.name, Domain(adapter))
        network = Network(self.model.view(self.site.name), self.model, self.site.runtime)
        warped: list[Tensor] = []

        def summarise(batch: Tensor) -> Tensor:
            found = network.summary(batch)
            warped.append(found.features.cpu())
            return found.logits

        seen = replace(self.observation(outputs), steadiness=self.steadiness(summarise, outputs, sample))
        return Candidate(name, adapter, seen, moments, warped[-1], frozenset(kinds))

    def observation(self, outputs: Outputs) -> Observation:
        """Of the sample, under the adapter that the site's domain now has."""
        if self.labelled.windowed and len(self.labelled):
            stats = measure(self.model, self.site.name, self.labelled, self.site.runtime, self.site.given.seed)
            return Observation(self.model.task, outputs, stats)
        return Observation.of(self.model.task, outputs, self.sample)

    def of_labelled(self, candidate: Candidate) -> Observation:
        """What was seen of the labelled images alone."""
        return replace(
            candidate.seen, outputs=Outputs(*(part[: len(self.labelled)] for part in candidate.seen.outputs))
        )

    @torch.no_grad()
    def steadiness(self, summarise: Net, outputs: Outputs, sample: Images) -> float:
        """Every candidate sees the same warped copies."""
        device = self.site.runtime.device
        count = self.model.budget.images(*WARPED)
        first = next(sample.batches(count, device))
        with seeded(device, "copies", self.site.given.seed):
            return self.model.task.steadiness(summarise, self.model.inputs.perturb, first, outputs.logits[: len(first)])

    def fit(self, start: Adapter, objectives: Sequence[Objective], usual: Mapping[str, Any], images: Images) -> Fitted:
        return self.site.fit(start, objectives, {**usual, **self.site.settings}, images, self.checkpoint())

    def checkpoint(self) -> Path | None:
        """Each run has its own."""
        self._runs += 1
        if self.site.checkpoint is None:
            return None
        return Path(self.site.checkpoint).with_suffix(f".{self._runs}.checkpoint")

    def trained(self, start: Candidate, step: str, kind: Kind, fitted: Fitted) -> Candidate:
        assert fitted.domain.adapter is not None
        return replace(self.look(start.then(step), fitted.domain.adapter, {*start.kinds, kind}), trained=fitted)

    def as_asked(self, candidate: Candidate) -> Adapter:
        """The kind of adapter that the user asked for, starting from the candidate's tensors."""
        assert candidate.adapter is not None
        if candidate.adapter.kind == self.site.adapter.kind:
            return candidate.adapter
        adapter = self.model.built(self.site.adapter)
        start = candidate.adapter.tensors()
        for name, tensor in adapter.tensors().items():
            if name in start:
                tensor.detach().copy_(start[name])
        return adapter

    @cached_property
    def _pixels(self) -> Tensor:
        """A short row for each input of the sample."""

        def small(batch: Tensor) -> Tensor:
            if batch.ndim == 4:
                return F.adaptive_avg_pool2d(batch, THUMBNAIL).flatten(1)
            return F.adaptive_avg_pool1d(batch.flatten(1), min(batch[0].numel(), 3 * THUMBNAIL**2))

        return torch.cat([small(batch) for batch in self.sample.batches(64)])

    def _scores_of(self, candidate: Candidate) -> dict[str, float]:
        """A score that the base has too stands beside the base's."""
        seen = candidate.seen
        base = self.base.seen
        found = {"steadiness": seen.steadiness, **scores.of_layers(candidate.moments, self.reference(candidate))}
        if self.has_basis:
            found |= scores.of_decisions(seen.decisions, base.decisions, self._pixels)
        elif seen.decides:
            found["clarity"] = scores.clarity(seen.decisions)
        elif self.profile is not None:
            found["distance"] = self.profile.distance(seen.outputs.features)
        if (counts := self.model.task.counts(seen.outputs.logits)) is not None:
            found["objects"] = float(counts.sum()) / len(counts)
        found |= {f"base {name}": self.scores.get(self.base.name, found)[name] for name in found}

        witness = self.candidates.get(WITNESS, candidate)
        if self.has_basis:
            found |= scores.of_changes(
                seen.decisions, base.decisions, None if witness is candidate else witness.seen.decisions
            )
        elif "late shift" in found:
            found["witness shift"] = self.scores.get(WITNESS, found)["late shift"]
        found |= dict.fromkeys(sorted(candidate.kinds), 1.0)
        return found | {
            "changed": seen.changed_from(base),
            "images": len(seen),
            "pretrained": float(self.model.pretrained),
        }

    def _is_shifted(self) -> bool | None:
        """None if there is no telling: stored statistics also differ from a site's where only its class mix does."""
        reference = self.reference(self.base)
        if not reference.keys() & self.base.moments.keys():
            return None
        if mean_shift(self.base.moments, reference) <= SHIFTED:
            return False
        return None if self.profile is None else True

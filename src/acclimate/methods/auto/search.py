"""What `auto`'s candidates share: the images that choose among them, and the base's view of those."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from acclimate.adapters import Adapter
from acclimate.backbones.moments import Moments
from acclimate.data.images import Images
from acclimate.engine.inputs import signature_of
from acclimate.evaluation.observation import Observation
from acclimate.evaluation.verdict import verdict_of
from acclimate.methods.site import Fitted, Site
from acclimate.model import Domain
from acclimate.objectives import Objective
from acclimate.shift.alignment import Reference, align, as_stored, mean_shift, under_mix
from acclimate.shift.profiling import measure_profile
from acclimate.summaries.profile import Profile
from acclimate.support import SOURCE

SAMPLE = 512, 128  # images, for a cheap and for a costly network; a layer's moments settle well before that
SHIFTED = 0.08  # deviations: above what an unshifted site reaches, and below any shift that costs much


@dataclass(frozen=True)
class Candidate:
    name: str
    adapter: Adapter
    seen: Observation  # of the search's sample
    moments: Mapping[str, Moments]
    trained: Fitted | None = None


class Search:
    def __init__(self, site: Site) -> None:
        self.site = replace(site, monitor=None)
        self.model = site.model
        self.sample = site.images.covering(site.model.budget.images(*SAMPLE)).without_labels()
        self.tried: list[Candidate] = []
        self._runs = 0
        self.warm = False  # whether the best so far is an earlier adapter
        self.profile: Profile | None = None
        if site.source is not None:
            self.profile = measure_profile(site.model, site.source, site.runtime, site.given.seed)
        elif stored := site.model.domain(SOURCE).profile:
            self.profile = Profile.restored(stored)
        self.unchanged = self.aligned("unchanged", site.unchanged(), {}, ())
        self.shifted = self._is_shifted()

    def reference(self, like: Candidate | None = None) -> Reference:
        """The source's moments under the mix that a candidate predicts, or else under its own."""
        if self.profile is None:
            return as_stored(self.model.net)
        if like is None:
            return under_mix(self.profile, self.profile.shares)
        seen = like.seen
        if seen.decides:
            return under_mix(self.profile, self.profile.mix_of(seen.decisions.probabilities, seen.decisions.features))
        return under_mix(self.profile, self.profile.mix_of(seen.predictions, seen.outputs.features))

    def aligned(self, name: str, start: Adapter, reference: Reference, layers: Collection[str]) -> Candidate:
        adapter, outputs, moments = align(self.model, start, self.sample, reference, layers, self.site.runtime)
        self.tried.append(Candidate(name, adapter, Observation(self.model.task, outputs), moments))
        return self.tried[-1]

    def trained(
        self, name: str, start: Adapter, objective: Objective, settings: Mapping[str, Any], images: Images
    ) -> Candidate:
        fitted = self.fit(start, [objective], settings, images)
        assert fitted.domain.adapter is not None
        self.tried[-1] = replace(self.aligned(name, fitted.domain.adapter, {}, ()), trained=fitted)
        return self.tried[-1]

    def fit(self, start: Adapter, objectives: Sequence[Objective], usual: Mapping[str, Any], images: Images) -> Fitted:
        self._runs += 1
        path = self.site.checkpoint and Path(self.site.checkpoint).with_suffix(f".{self._runs}.checkpoint")
        return self.site.fit(start, objectives, {**usual, **self.site.settings}, images, path)

    def as_asked(self, candidate: Candidate) -> Adapter:
        """The kind of adapter that the user asked for, starting from the candidate's tensors."""
        adapter = self.model.built(self.site.adapter)
        start = candidate.adapter.tensors()
        for name, tensor in adapter.tensors().items():
            if name in start:
                tensor.detach().copy_(start[name])
        return candidate.adapter if candidate.trained else adapter

    def fitted(self, best: Candidate) -> Fitted:
        """The verdicts of the candidates are on the images that chose among them."""
        settings = self.site.given.model_dump(mode="json", exclude={"device"}) | {"steps": 0}
        training = best.trained.domain.training if best.trained else {"backbone": "frozen", "settings": settings}
        training = {**training, "images": len(self.site.images)}
        domain = Domain(best.adapter, training, signature_of(self.model, self.site.images))
        verdicts = {other.name: verdict_of(self.unchanged.seen, other.seen)[0] for other in self.tried}
        return Fitted(domain, best.trained.history if best.trained else [], chosen=best.name, candidates=verdicts)

    def _is_shifted(self) -> bool | None:
        """None if there is no telling: stored statistics also differ from a site's where only its class mix does."""
        reference = self.reference(self.unchanged)
        moments = self.unchanged.moments
        if not reference.keys() & moments.keys():
            return None
        if self.profile is not None:
            return mean_shift(moments, reference) > SHIFTED
        return None if mean_shift(moments, reference) > SHIFTED else False

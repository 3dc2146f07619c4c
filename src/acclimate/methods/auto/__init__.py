"""`auto`: try a few adapters, and keep one only if images that it never saw speak for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from acclimate.adapters import Adapter, Norm
from acclimate.core import SOURCE
from acclimate.core.layers import norm_layers
from acclimate.data.images import Images
from acclimate.data.labels import UNLABELLED
from acclimate.engine.loop import History, fit
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Settings
from acclimate.engine.statistics import owned_layers
from acclimate.evidence.observation import Observation, observe
from acclimate.evidence.verdict import MIN_IMAGES, Evidence, Verdict, prefers, weigh
from acclimate.methods.auto.clusters import by_clusters
from acclimate.methods.auto.neighbours import relabel
from acclimate.methods.base import Method
from acclimate.methods.budget import checked_count, learning_rate_for, length_for
from acclimate.methods.site import Fitted, Site
from acclimate.model import Adaptable, Domain
from acclimate.objectives import Consistency, Objective, Supervised
from acclimate.objectives.filtered import FILTERS, Filtered
from acclimate.support.files import PathLike, discarding_last

UNCHANGED = "unchanged"
EARLY_STEPS, EVEN_STEPS, FILTERED_STEPS, NEIGHBOUR_STEPS, LABELLED_STEPS = 400, 800, 1000, 1600, 100
CLUSTER_STEPS, CLUSTER_RATE = 400, 3.0
WEAK_BALANCE = 0.2
UNFIT = 0.05  # the loss of steadiness at which new statistics are given up
EVEN_ENOUGH = 0.6  # the effective number of predicted classes, as a share of all
CLEARER = 0.03  # the gain in the base's mean confidence that shows a filter to help
# Times the usual rate. Batch statistics absorb part of every step; stored ones do not.
RATES = {"batch": 0.4, "stored": 0.1}
TAUGHT = 2.0  # times those, where the teacher is fixed and so cannot drift


@dataclass(frozen=True)
class Candidate:
    name: str
    adapter: Adapter
    fitted: Fitted
    seen: Observation
    verdict: Verdict
    evidence: Evidence


def split(model: Adaptable, images: Images, seed: int) -> tuple[Images, Images]:
    """Images to train on, and images to check: half of those with labels, and a quarter of all."""
    images = images.shuffled("held out", seed)
    known, most = images.known, checked_count(model)
    checked = known & (known.cumsum(0) % 2 == 1) & (known.cumsum(0) <= 2 * most)
    wanted = min(most, max(MIN_IMAGES, len(images) // 4), len(images) // 2) - int(checked.sum())
    checked |= ~known & ((~known).cumsum(0) <= wanted)
    return images[~checked], images[checked]


class Search:
    def __init__(self, site: Site) -> None:
        self.site, self.model, self.domain, self.settings = (
            replace(site, monitor=None),
            site.model,
            site.name,
            site.settings,
        )
        self.images, self.checked, self.before = site.images, site.checked, site.before
        self._given, self._whole, self._runtime, self._photos = (
            site.given,
            site.adapter,
            site.runtime,
            site.model.inputs.large,
        )
        self._calibration = 256 if self._photos else 1024
        self._statistics = "stored"  # as the latest consistency fit had them
        self.tried: list[Candidate] = []

    @discarding_last()
    def run(self) -> Candidate:
        """Leaves the best candidate as the domain's adapter."""
        best = self._try(UNCHANGED, self.site.unchanged(), [], {"calibration": 0})
        if len(self.checked) >= MIN_IMAGES and list(self._whole.parameters()):
            best = self._without_labels(best)
        if len(self.images.labelled()) and list(self._whole.parameters()):
            best = self._with_labels(best)
        return best

    def _without_labels(self, unchanged: Candidate) -> Candidate:
        """The cautious candidates are safe under any class mix. Adapting all layers towards an even mix gains far more
        where the mix is even, and ruins the model where it is not, so it has to beat them where their answers differ.
        """
        paths = [path for path, _ in norm_layers(self.model.net)]
        early = self._only(paths[: (len(paths) + 2) // 3])
        cautious = [*self._consistency("early layers", early, WEAK_BALANCE, EARLY_STEPS), *self._filtered()]
        if self._photos:
            cautious.append(self._clustered(paths[-((len(paths) + 3) // 4) :]))
        cautious = [candidate for candidate in cautious if candidate.verdict != "hurt"]
        if max(c.seen.variety for c in (unchanged, *cautious)) >= EVEN_ENOUGH * len(self.model.classes):
            for even in self._consistency("all layers", self._whole, 1.0, EVEN_STEPS):
                if even.verdict == "helped" and all(prefers(rival.seen, even.seen) for rival in cautious):
                    return self._with_neighbours(even, paths[len(paths) // 2]) if paths and not self._photos else even
        helped = [candidate for candidate in cautious if candidate.verdict == "helped"]
        return max(helped, key=lambda candidate: candidate.evidence.steadiness[1], default=unchanged)

    def _only(self, paths: Sequence[str]) -> Adapter:
        return self._whole.narrowed(paths) if paths else self._whole

    def _consistency(self, name: str, start: Adapter, balance: float, steps: int) -> list[Candidate]:
        """New statistics do harm if the stored ones were never the source's, as in a frozen pretrained network.

        On photos, the fit is then left out: it takes minutes, and gains little without new statistics.
        """
        self.model.put(self.domain, Domain(self.model.built(start)))
        statistics = "batch" if owned_layers(self.model, self.domain) else "stored"
        if statistics == "batch":
            alone = self._try(f"statistics of {name}", start, [], {"calibration": self._calibration})
            statistics = "stored" if alone.evidence.steadiness[1] < alone.evidence.steadiness[0] - UNFIT else "batch"
            if statistics == "stored" and self._photos:
                return []
        self._statistics = statistics
        return [self._try(name, start, [Consistency(self.domain, balance=balance)], self._usual(steps, statistics))]

    def _clustered(self, late: Sequence[str]) -> Candidate:
        """The last layers learn the clusters as well as all would, and spare most of the backward pass."""
        images = by_clusters(self.model, SOURCE, self.images, self._runtime)
        start = self.model.built(self._only(late) if isinstance(self._whole, Norm) else self._whole)
        settings = {
            "steps": 4 * length_for(self.model, images, CLUSTER_STEPS)["steps"],
            "batch_size": 16,
            "statistics": "stored",
        }
        settings |= {"adapter_rate": learning_rate_for(start, CLUSTER_RATE), **self.settings}
        return self._try(
            "clusters", start, [Supervised(self.domain, augment=self.model.inputs.perturb)], settings, images
        )

    def _filtered(self) -> list[Candidate]:
        """A candidate for the filter under which the base is most confident, if clearly more so than without."""
        gains = {}
        for name, clean in FILTERS.items() if self.images.pixels.ndim == 4 else ():
            seen = observe(self.model, SOURCE, self.checked, self._runtime, self._given.seed, 0, clean)
            gains[name] = float((seen.plain.amax(1) - self.before.plain.amax(1)).mean())
        if max(gains.values(), default=0) < CLEARER:
            return []
        name = max(gains, key=gains.__getitem__)
        settings = self._usual(FILTERED_STEPS, self._statistics, TAUGHT)
        return [self._try(f"{name} filter", self._whole, [Filtered(self.domain, FILTERS[name])], settings)]

    def _with_neighbours(self, best: Candidate, layer: str) -> Candidate:
        self.model.put(self.domain, best.fitted.domain)
        images = relabel(self.model, self.domain, self.images, layer, self._runtime)
        if images is None:
            return best
        settings = self._usual(NEIGHBOUR_STEPS, self._statistics, TAUGHT)
        objective = Supervised(self.domain, augment=self.model.inputs.perturb)
        tuned = self._try(f"{best.name}, then neighbours", best.adapter, [objective], settings, images)
        return tuned if tuned.verdict == "helped" else best

    def _usual(self, steps: int, statistics: str, boost: float = 1.0) -> dict[str, Any]:
        usual = {"batch_size": 32, "calibration": self._calibration, "statistics": statistics}
        return (
            length_for(self.model, self.images, steps)
            | usual
            | {"adapter_rate": boost * self._rate(statistics), **self.settings}
        )

    def _with_labels(self, best: Candidate) -> Candidate:
        """Go on from the best candidate. The labels that were held out decide, and must show a gain over the base."""
        settings = {"steps": LABELLED_STEPS, "batch_size": 32, "statistics": "stored"}
        settings |= {"adapter_rate": self._rate("stored"), **self.settings}
        tuned = self._try(
            f"{best.name}, then labels",
            best.adapter,
            [Supervised(self.domain, augment=self.model.inputs.perturb)],
            settings,
        )
        better = tuned.verdict == "helped" and (tuned.evidence.gain or 0) > (best.evidence.gain or 0)
        return tuned if better else best

    def _rate(self, statistics: str) -> float:
        return learning_rate_for(self._whole, RATES[statistics])

    def _try(
        self,
        name: str,
        start: Adapter,
        objectives: Sequence[Objective],
        settings: Mapping[str, Any],
        images: Images | None = None,
    ) -> Candidate:
        path = self.site.checkpoint and Path(self.site.checkpoint).with_suffix(f".{len(self.tried)}.checkpoint")
        fitted = self.site.fit(start, objectives, {"steps": 0, **settings}, images, path)
        seen = self.before if name == UNCHANGED else self.site.observe(fitted.domain)
        judged = weigh(self.before, seen, self.checked)
        self.tried.append(Candidate(name, self.model.adapter(self.domain), fitted, seen, *judged))
        return self.tried[-1]


def auto(site: Site) -> Fitted:
    search = Search(site)
    best = search.run()
    notes = ("Nothing was shown to help, or there are too few images, so this adapter changes nothing.",) * (
        best.name == UNCHANGED
    )
    candidates = {candidate.name: candidate.verdict for candidate in search.tried}
    return replace(best.fitted, seen=best.seen, chosen=best.name, candidates=candidates, notes=notes)


AUTO = Method(auto, labels="optional", needs="classes", split=split, trains_backbone=False, caution="")

"""What `auto`'s candidates share: the sample of images that they run on, and what is known of the source."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.adapters import Adapter
from acclimate.backbones.layers import has_statistics
from acclimate.backbones.moments import Moments
from acclimate.backbones.outputs import Outputs
from acclimate.data.images import Images
from acclimate.engine.checks import trained_layers, unreachable_layers
from acclimate.engine.inference import all_outputs
from acclimate.engine.rebasing import owns_batch_norms, rebased
from acclimate.engine.runtime import Network
from acclimate.engine.settings import Statistics
from acclimate.evaluation.observation import Observation, scored
from acclimate.methods.auto.candidate import Candidate, Step
from acclimate.methods.site import Fitted, Site
from acclimate.model import Domain
from acclimate.objectives import Objective
from acclimate.shift.alignment import Reference, align, as_stored, mean_shift, under_mix
from acclimate.shift.profiling import measure_profile
from acclimate.summaries.profile import Profile
from acclimate.support import SOURCE, parallel
from acclimate.support.seeds import seeded

# Each pair is a number of images, for a cheap and for a costly network.
SAMPLE = 1024, 512
TAUGHT = 2048, 2048  # the sample with a teacher, whose pass costs more than all others
WARPED = 256, 128
WARPED_WITH_LABELS = 16  # for the summary alone
RESERVED, REWRITING = 48, 128
SHIFTED = 0.08  # deviations: above what an unshifted site reaches, and below any shift that costs much


class Search:
    """The state of one `auto` run. `images` are the site's, labelled first; candidates run on the first, `sample`."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.model = site.model
        shuffled = site.images.shuffled(site.given.seed)
        self.images = shuffled[(~shuffled.known).long().argsort(stable=True)]
        usual = SAMPLE if site.teacher is None else TAUGHT
        size = self.model.budget.images(*(self.model.task.defaults.sample or usual))
        self.sample = self.images.take_windows(size)
        self.labelled = self.images[:size].labelled()
        self.profile = _profile(site)
        self._runs = 0

        unchanged = align(self.model, site.unchanged(), self.sample, {}, (), site.runtime)
        self.layers = list(unchanged.moments)  # the normalisation layers, in the order in which they run
        self.base = self._candidate(Step.UNCHANGED, None, *unchanged)
        self.candidates = [self.base]
        self.shifted = self._is_shifted(unchanged.moments)

    @property
    def classifies(self) -> bool:
        return self.base.seen.classifies

    @property
    def has_batch_norm(self) -> bool:
        return any(has_statistics(self.model.net.get_submodule(path)) for path in self.layers)

    @property
    def reserved(self) -> int:
        """How many of the sample's last images get no pseudo-label, so that they show the confidence on new images."""
        return min(RESERVED, (len(self.sample) - len(self.labelled)) // 4)

    @property
    def source_mix(self) -> Tensor:
        """The normalised square roots of the source's class shares, since a site's shares match them only roughly."""
        classes = self.base.seen.decisions.logits.shape[1]
        if self.profile is None or self.profile.classes is None:
            return torch.full((classes,), 1 / classes)
        shares = torch.full((classes,), 1e-3).index_copy(0, self.profile.classes, self.profile.shares)
        return F.normalize(shares.sqrt(), p=1, dim=0)

    def reference(self, seen: Observation | None = None) -> Reference:
        """The source's moments under the class mix that was `seen`, or else under its own."""
        if self.profile is None:
            return as_stored(self.model.net)
        if seen is None:
            return under_mix(self.profile, self.profile.shares)
        if seen.decides:
            return under_mix(self.profile, self.profile.mix_of(seen.decisions.probabilities, seen.decisions.features))
        return under_mix(self.profile, self.profile.mix_of(seen.predictions, seen.outputs.features))

    def rows_of(self, images: Images) -> Tensor:
        """Return the positions of these labelled images in the sample."""
        return torch.isin(self.labelled.rows, images.rows).nonzero()[:, 0]

    def lost_classes(self, candidate: Candidate) -> list[int]:
        """Return the classes whose detections fell sharply on the sample. A few labels would miss a rare class."""
        before, after = (own.seen.outputs.logits for own in (self.base, candidate))
        return self.model.task.label_free.lost_classes(before, after, self.labelled.labels)

    def aligned(self, step: Step, start: Adapter, layers: Sequence[str]) -> Candidate:
        """`start` with these layers moved by as much as the site differs from the source, in one pass."""
        found = align(self.model, start, self.sample, self.reference(), layers, self.site.runtime)
        return self._candidate(step, self.base, *found)

    def evaluated(self, step: Step, parent: Candidate, fitted: Fitted) -> Candidate:
        """Return a candidate for a trained adapter, by running it on the sample."""
        assert fitted.domain.adapter is not None
        return replace(self._candidate(step, parent, fitted.domain.adapter, self.outputs(fitted), {}), trained=fitted)

    def outputs(self, fitted: Fitted) -> Outputs:
        self.model.put(self.site.name, fitted.domain)
        outputs = all_outputs(self.model, self.site.name, self.sample, self.site.runtime, 0, batch_size=32)
        parallel.follow_leader(outputs)  # all processes must come to the same choices
        return outputs

    def error_rate(self, candidate: Candidate, labelled: Images) -> float:
        """Return the candidate's mean error on these images."""
        stats = self.site.observe(Domain(candidate.adapter), labelled).stats or {}
        return float(agreed(self.model.task.scoring.errors_in(stats).float().mean()))

    def with_logits(self, candidate: Candidate, logits: Tensor) -> Observation:
        """Return the candidate's observation of the sample with new `logits`, after a change to its head alone."""
        seen = Observation.of(self.model.task, Outputs(logits, candidate.seen.outputs.features), self.sample)
        return replace(seen, steadiness=candidate.seen.steadiness, taught=candidate.seen.taught)

    def fit(self, start: Adapter, objective: Objective, settings: Mapping[str, Any], images: Images) -> Fitted:
        return self.site.fit(start, [objective], settings, images, self.checkpoint())

    def for_training(self, adapter: Adapter, statistics: Statistics) -> tuple[Adapter, Statistics]:
        """Return an equivalent adapter and the statistics to train on: "batch" if wanted and possible, or "stored"."""
        if self.site.settings.get("statistics", statistics) == "stored" or not owns_batch_norms(self.model, adapter):
            return adapter, "stored"
        return rebased(self.model, adapter, self.sample.take_windows(REWRITING), self.site.runtime, seed=0), "batch"

    def checkpoint(self) -> Path | None:
        """Return a new checkpoint path, since each run needs its own, or None if checkpoints are off."""
        self._runs += 1
        if self.site.checkpoint is None:
            return None
        return Path(self.site.checkpoint).with_suffix(f".{self._runs}.checkpoint")

    @cached_property
    def is_blocked(self) -> bool:
        """Whether the network's `forward` keeps the gradient from every layer that the adapter would train."""
        adapter = self.site.adapter
        trained = trained_layers(adapter)
        return bool(trained) and set(unreachable_layers(self.model, adapter)) >= trained

    def can_train(self) -> bool:
        return self.site.effort == "full" and any(True for _ in self.site.adapter.parameters()) and not self.is_blocked

    def as_asked(self, adapter: Adapter) -> Adapter:
        """The kind of adapter that the user asked for, starting from this one's tensors."""
        if adapter.kind == self.site.adapter.kind:
            return adapter
        asked = self.model.built(self.site.adapter)
        start = adapter.tensors()
        for name, tensor in asked.tensors().items():
            if name in start:
                tensor.detach().copy_(start[name])
        return asked

    @torch.no_grad()
    def _candidate(
        self, step: Step, parent: Candidate | None, adapter: Adapter, outputs: Outputs, moments: Mapping[str, Moments]
    ) -> Candidate:
        site = self.site
        task = self.model.task
        self.model.put(site.name, Domain(adapter))
        seen = scored(self.model, site.name, outputs, self.sample, self.labelled, site.runtime, site.given.seed)

        network = Network(self.model.view(site.name), self.model, site.runtime)
        warped: list[Tensor] = []

        def summarise(batch: Tensor) -> Tensor:
            warped.append(network.summary(batch).logits)
            parallel.follow_leader(warped)
            return warped[-1]

        first = next(self.sample.batches(self._warped_count(), site.runtime.device))
        with seeded(site.runtime.device, "copies", site.given.seed):  # every candidate sees the same copies
            steadiness = task.label_free.steadiness(
                summarise, self.model.inputs.displace, first, outputs.logits[: len(first)]
            )
        seen = replace(seen, steadiness=steadiness)
        return Candidate(step, parent, adapter, seen, warped[-1].cpu(), self._late_shift(moments, seen))

    def _warped_count(self) -> int:
        if warped := self.model.task.defaults.warped:
            return self.model.budget.images(*warped)
        if len(self.labelled) >= WARPED_WITH_LABELS:
            return WARPED_WITH_LABELS
        count = self.model.budget.images(*WARPED)
        # Two candidates then take under three passes.
        return min(count, max(2, len(self.sample) // 4)) if self.site.effort == "quick" else count

    def _late_shift(self, moments: Mapping[str, Moments], seen: Observation) -> float | None:
        reference = self.reference(seen)
        known = [path for path in moments if path in reference]
        return mean_shift(moments, {path: reference[path] for path in known[len(known) // 2 :]}) if known else None

    def _is_shifted(self, moments: Mapping[str, Moments]) -> bool | None:
        """Return whether the site is shifted, or None if unknown: without a profile, a new class mix looks the same."""
        reference = self.reference(self.base.seen)
        if not reference.keys() & moments.keys():
            return None
        if mean_shift(moments, reference) <= SHIFTED:
            return False
        return None if self.profile is None else True


def agreed(tensor: Tensor) -> Tensor:
    """Overwrite `tensor` with the first process's values and return it, so that all processes choose alike."""
    parallel.follow_leader([tensor])
    return tensor


def _profile(site: Site) -> Profile | None:
    if stored := site.model.domain(SOURCE).profile:
        return Profile.restored(stored)
    return None if site.source is None else measure_profile(site.model, site.source, site.runtime, site.given.seed)

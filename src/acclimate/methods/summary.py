"""Turning a method's result into the domain to keep and the `Adaptation` that is reported."""

import time
from dataclasses import replace
from typing import NamedTuple

from acclimate.adapters import Transfer
from acclimate.data.images import Images
from acclimate.engine.inputs import memory_of, stamp_of
from acclimate.evaluation.adaptation import Adaptation, Snapshot
from acclimate.evaluation.gain import gain_at_one_look
from acclimate.evaluation.observation import Observation
from acclimate.evaluation.scores import leading_interval
from acclimate.evaluation.verdict import collapsed, verdict_of
from acclimate.methods.base import Method
from acclimate.methods.site import Fitted, Site
from acclimate.model import Domain
from acclimate.shift.drift import appearance_of
from acclimate.summaries.appearance import Appearance
from acclimate.summaries.memory import Memory, memories_in, remembering
from acclimate.support import SOURCE

DESCRIBED = 200  # images, at least, from which a domain's appearance is taken


class Conclusion(NamedTuple):
    domain: Domain  # to keep
    result: Adaptation
    checked: Images
    before: Observation
    after: Observation


def conclude(site: Site, name: str, method: Method, fitted: Fitted, began: float) -> Conclusion:
    domain = fitted.domain
    warnings = list(fitted.notes)
    supervised = method.labels == "required"
    checked, before = fitted.checked or (site.checked, site.before)
    after = site.observe(domain) if fitted.seen is None else fitted.seen
    collapse = not supervised and fitted.chosen is None and collapsed(before, after)
    if collapse:
        old, new = (side.decisions.mix.max() for side in (before, after))
        warnings.append(
            f"The run collapsed: the commonest class's share of the predictions grew from {old:.0%} to {new:.0%}."
        )
        if site.backbone == "frozen":
            domain = replace(domain, adapter=site.unchanged())
            after = before
            warnings[-1] += " It was undone, so this adapter changes nothing."
    if after.stats and not (site.held_out or fitted.cross_validated):
        after = replace(after, stats=None)  # labels that trained the adapter would flatter it

    task = site.model.task
    verdict, evidence = (None, None) if supervised else verdict_of(before, after)
    verdict = "hurt" if collapse else verdict
    if before.stats and after.stats:
        if gain_at_one_look(task, before.stats, after.stats)[0] < 0:
            warnings.append("The adapter scores below the base on the labelled images that it was checked on.")
    elif not supervised and after is not before and method.caution:
        warnings.append(method.caution)
    training = remembering({**domain.training, "method": name, "verdict": verdict}, _memories(site, fitted))
    appearance = _appearance(site, fitted, domain, after)
    domain = replace(domain, training=training, stamp=stamp_of(site.model, site.images), appearance=appearance)
    site.model.put(site.name, domain)
    adapter = site.model.adapter(site.name)
    result = Adaptation(
        domain=site.name,
        method=name,
        parameters=sum(tensor.numel() for tensor in adapter.saved().values()),
        ranks=adapter.ranks if isinstance(adapter, Transfer) else None,
        images=len(site.images),
        seconds=time.perf_counter() - began,
        checked=len(checked),
        held_out=site.held_out,
        before=Snapshot.of(before),
        after=Snapshot.of(after, fitted.sampled[1] if fitted.sampled else None),
        verdict=verdict,
        evidence=evidence,
        chosen=fitted.chosen,
        candidates=fitted.candidates,
        scores=fitted.scores,
        weights=fitted.weights,
        warnings=warnings,
        history=fitted.history,
        cross_validated=fitted.cross_validated,
        interval=leading_interval(task, after.stats) if after.stats else None,
        expected_gain=evidence.interval if evidence else None,
        rehearsal=fitted.rehearsal,
        teacher=fitted.teacher,
    )
    return Conclusion(domain, result, checked, before, after)


def _memories(site: Site, fitted: Fitted) -> list[Memory]:
    """Return hashes of all labelled images that shaped the adapter: the site's, and those of adapters it came from."""
    memories = list(site.inherited)
    for name in fitted.weights:
        if name != SOURCE:
            memories += memories_in(site.model.domain(name).training)
    if site.images.known.any():
        memories.append(memory_of(site.model, site.name, site.images.labelled()))
    return memories


def _appearance(site: Site, fitted: Fitted, domain: Domain, after: Observation) -> Appearance | None:
    """Return the site's appearance for drift checks, or None if inputs are not images or the file has a budget."""
    if not site.model.has_traits or site.adapter.options().get("budget"):
        return None
    if fitted.sampled:
        return appearance_of(site.model, *fitted.sampled)
    if len(site.checked) >= min(DESCRIBED, len(site.images)) and not fitted.cross_validated:
        return appearance_of(site.model, site.checked, after.outputs)
    sample = site.images.shuffled("appearance").take_windows(DESCRIBED).without_labels()
    return appearance_of(site.model, sample, site.observe(domain, sample).outputs)

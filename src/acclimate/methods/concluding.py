"""From what a method has fitted to what the user is told."""

from dataclasses import replace

from acclimate.adapters import Transfer
from acclimate.evidence.adaptation import Adaptation, Snapshot
from acclimate.evidence.observation import Observation
from acclimate.evidence.verdict import collapsed, weigh
from acclimate.methods.base import Method
from acclimate.methods.site import Fitted, Site
from acclimate.model import Domain

LIMITS = "Without labels, the verdict is evidence and not a measurement."


def conclude(
    site: Site, name: str, method: Method, fitted: Fitted, held_out: bool
) -> tuple[Domain, Observation, Adaptation]:
    """The domain to keep, what it makes of the checked images, and the summary."""
    domain, warnings, supervised = fitted.domain, list(fitted.notes), method.labels == "required"
    before, after = site.before, fitted.seen or site.observe(domain)
    if not supervised and fitted.chosen is None and collapsed(before, after):
        warnings.append(f"The run collapsed: one class grew from {before.mix.max():.0%} to {after.mix.max():.0%}.")
        if site.backbone == "frozen":
            domain, after = replace(domain, adapter=site.unchanged()), before
            warnings[-1] += " It was undone, so this adapter changes nothing."

    verdict, evidence = (None, None) if supervised else weigh(before, after, site.checked)
    if supervised and _loss(site, after) > _loss(site, before):
        warnings.append("The adapter scores below the base on the checked images.")
    elif not supervised and after is not before:
        warnings.append(f"{LIMITS} {method.caution}".strip())
    domain = replace(domain, training={**domain.training, "method": name, "verdict": verdict})
    site.model.put(site.name, domain)
    adapter = site.model.adapter(site.name)
    result = Adaptation(
        domain=site.name,
        method=name,
        parameters=sum(tensor.numel() for tensor in adapter.saved().values()),
        ranks=adapter.ranks if isinstance(adapter, Transfer) else None,
        images=len(site.images),
        seconds=0.0,
        checked=len(site.checked),
        held_out=held_out,
        before=Snapshot.of(before, site.checked),
        after=Snapshot.of(after, site.checked),
        verdict=verdict,
        evidence=evidence,
        chosen=fitted.chosen,
        candidates=fitted.candidates,
        weights=fitted.weights,
        warnings=warnings,
        history=fitted.history,
    )
    return domain, after, result


def _loss(site: Site, seen: Observation) -> float:
    return float(seen.errors(site.checked).mean())

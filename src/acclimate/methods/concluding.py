"""From what a method has fitted to what the user is told."""

from dataclasses import replace

from acclimate.adapters import Transfer
from acclimate.engine.inputs import stamp_of
from acclimate.evaluation.adaptation import Adaptation, Snapshot
from acclimate.evaluation.comparison import leading_interval
from acclimate.evaluation.observation import Observation
from acclimate.evaluation.sampling import training_marks
from acclimate.evaluation.verdict import collapsed, weigh
from acclimate.methods.base import Method
from acclimate.methods.site import Fitted, Site
from acclimate.model import Domain
from acclimate.shift.drift import appearance_of
from acclimate.summaries.appearance import Appearance

DESCRIBED = 200  # images, at least, from which a domain's appearance is taken
LIMITS = "Without labels, the verdict is evidence and not a measurement: `compare` gives one from a few."


def conclude(site: Site, name: str, method: Method, fitted: Fitted) -> tuple[Domain, Observation, Adaptation]:
    """The domain to keep, what it makes of the checked images, and the summary."""
    domain, warnings, supervised = fitted.domain, list(fitted.notes), method.labels == "required"
    before, after = site.before, fitted.seen or site.observe(domain)
    if not supervised and fitted.chosen is None and collapsed(before, after):
        warnings.append(f"The run collapsed: one class grew from {before.mix.max():.0%} to {after.mix.max():.0%}.")
        if site.backbone == "frozen":
            domain, after = replace(domain, adapter=site.unchanged()), before
            warnings[-1] += " It was undone, so this adapter changes nothing."

    # Labels that trained the adapter would flatter it.
    checked = site.checked if site.held_out or fitted.cross_validated else site.checked.without_labels()
    known, task = checked.known, site.model.task
    verdict, evidence = (None, None) if supervised else weigh(before, after, checked, fitted.independent)
    if known.any():
        old, new = (task.errors(side.outputs.logits[known], checked.labels[known]).mean() for side in (before, after))
        warnings += ["The adapter scores below the base on the checked images."] * bool(new > old)
    elif not supervised and after is not before:
        warnings.append(f"{LIMITS} {method.caution}".strip())
    training = {**domain.training, "method": name, "verdict": verdict}
    if site.images.known.any():
        training["labelled"] = training_marks(site.images)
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
        seconds=0.0,
        checked=len(site.checked),
        held_out=site.held_out,
        before=Snapshot.of(before, site.checked),
        after=Snapshot.of(after, checked),
        verdict=verdict,
        evidence=evidence,
        chosen=fitted.chosen,
        candidates=fitted.candidates,
        weights=fitted.weights,
        warnings=warnings,
        history=fitted.history,
        cross_validated=fitted.cross_validated,
        interval=leading_interval(task, after.predictions[known], checked.labels[known]) if known.any() else None,
    )
    return domain, after, result


def _appearance(site: Site, fitted: Fitted, domain: Domain, after: Observation) -> Appearance | None:
    """An adapter with a budget spends its bytes on tensors."""
    if not site.model.has_traits or site.adapter.options().get("budget"):
        return None
    if fitted.sampled:
        return appearance_of(site.model, fitted.sampled[0], fitted.sampled[1].predictions)
    if len(site.checked) >= min(DESCRIBED, len(site.images)) and not fitted.cross_validated:
        return appearance_of(site.model, site.checked, after.predictions)
    sample = site.images.shuffled("appearance").covering(DESCRIBED)
    return appearance_of(site.model, sample, site.observe(domain, sample).predictions)

"""`auto`: each file proposes candidates, `scores` looks at them without labels, and one fitted `rule` chooses."""

from dataclasses import replace

from acclimate.engine.inputs import signature_of
from acclimate.evaluation.gain import Verdict
from acclimate.evaluation.observation import Observation
from acclimate.methods.auto import consistency, denoising, features, labels, statistics, whole
from acclimate.methods.auto.candidate import Candidate
from acclimate.methods.auto.rule import Forecast
from acclimate.methods.auto.search import Search
from acclimate.methods.base import Method
from acclimate.methods.site import Fitted, Site
from acclimate.model import Domain
from acclimate.support.files import discarding_last

# In this order, since each may go on from the leader so far.
PROPOSALS = {
    "quick": (whole.earlier, statistics.propose, features.propose),
    "full": (
        whole.earlier,
        statistics.propose,
        whole.rehearsed,
        whole.matched,
        denoising.propose,
        consistency.propose,
        features.propose,
    ),
}
NOTHING = "so this adapter changes nothing."
NO_SHIFT = f"No shift was seen, {NOTHING} The base will do for this site."
NO_NORMS = f"The network has no normalisation layers, {NOTHING} Try --kind transfer."
NO_REPAIR = (
    f"A shift was seen, but no repair could be shown to be safe, {NOTHING} "
    "Label some of the images, and adapt with those."
)
NO_SIGHT = f"Nothing was shown to help, {NOTHING} To be sure of the base, label a few images."
ONE_CLASS = (
    "The base gives {:.0%} of the images one class. A site of one class and a broken network look alike, "
    f"{NOTHING} Label ten of the images, and adapt with those."
)
LOST = (
    "A candidate was refused, since it lost most of the base's '{}', and the labels hold too few to tell who is right. "
    "Label some images that have it."
)
MOSTLY = 0.75  # of the answers
NO_PROFILE = (
    "The model has no profile of its source, so a change of appearance cannot be told from a change of class mix. "
    "With one, auto has more repairs to try, and ends early where nothing has shifted: run `profile`, or give --source."
)


@discarding_last()
def auto(site: Site) -> Fitted:
    search = Search(site)
    for propose in PROPOSALS[site.effort] if search.shifted is not False else (whole.earlier,):
        for candidate in propose(search):
            search.add(candidate)

    best = search.choice()
    forecast = search.forecasts[best.name]
    start = search.leader()
    estimate = None
    for lesson, gain in sorted(labels.lessons(search, start), key=lambda pair: -pair[1].middle)[:1]:
        if gain.middle > 0 and (taught := search.forecasts[start.name].plus(gain)).middle > forecast.middle:
            made = lesson.make()
            if not search.loses_a_class(made):
                best, forecast, estimate = made, taught, lesson.estimate
    return _fitted(search, best, forecast, estimate)


def _fitted(search: Search, best: Candidate, forecast: Forecast, estimate: Observation | None) -> Fitted:
    """An `estimate` is of the labelled images, from runs that each left them out."""
    site = search.site
    settings = site.given.model_dump(mode="json", exclude={"device"}) | {"steps": 0}
    fitted = best.trained or Fitted(Domain(training={"backbone": "frozen", "settings": settings}))
    training = {**fitted.domain.training, "images": len(site.images)}
    changed = best.seen.changed_from(search.base.seen)
    verdicts = {name: found.verdict(search.scores[name]["changed"]) for name, found in search.forecasts.items()}
    verdicts = {name: verdict for name, verdict in verdicts.items() if search.candidates[name].adapter is not None}
    verdicts[best.name] = forecast.verdict(changed)
    fitted = replace(
        fitted,
        domain=Domain(best.adapter, training, signature_of(search.model, site.images)),
        checked=(search.sample, search.base.seen),
        seen=best.seen,
        sampled=(search.sample, best.seen.outputs),
        chosen=best.name,
        candidates=verdicts if search.has_basis or len(search.labelled) else _unjudged(verdicts),
        notes=(*fitted.notes, *_notes(search, best)),
    )
    if search.has_basis:
        fitted = replace(fitted, expected_gain=(max(forecast.low, -1.0), min(forecast.high, 1.0)))
    if not len(search.labelled):
        return fitted
    before, after = (search.of_labelled(candidate) for candidate in (search.base, best))
    return replace(fitted, checked=(search.labelled, before), seen=estimate or after, cross_validated=True)


def _unjudged(verdicts: dict[str, Verdict]) -> dict[str, Verdict]:
    return {name: verdict if verdict == "no-change" else "unsure" for name, verdict in verdicts.items()}


def _notes(search: Search, best: Candidate) -> list[str]:
    if len(search.labelled):
        return [LOST.format(search.model.classes[number]) for number in sorted(search.lost)]
    advice = [NO_PROFILE] if search.profile is None else []
    if best is not search.base:
        return advice
    if not search.site.adapter.tensors():
        return [NO_NORMS]
    if search.shifted is False:
        return [NO_SHIFT, *advice]
    if search.has_basis and (share := float(best.seen.decisions.mix.max())) >= MOSTLY:
        return [ONE_CLASS.format(share), *advice]
    return [NO_REPAIR if search.shifted else NO_SIGHT, *advice]


AUTO = Method(auto, labels="optional", source="optional", trains_backbone=False, caution="")

"""`auto`: fit a few candidate adapters, and choose one by the site's labels, or by label-free scores."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from acclimate.engine.inputs import signature_of
from acclimate.evaluation.adaptation import Snapshot
from acclimate.evaluation.observation import Observation
from acclimate.evaluation.teacher import TeacherTrial
from acclimate.evaluation.verdict import verdict_of
from acclimate.methods.auto import denoising, evidence, labels, pseudo_labels, tuning
from acclimate.methods.auto.advice import advice
from acclimate.methods.auto.candidate import Candidate, Step
from acclimate.methods.auto.confidence import calibrated, like_the_base
from acclimate.methods.auto.consistency import self_trained
from acclimate.methods.auto.head import with_new_head
from acclimate.methods.auto.repairs import repairs
from acclimate.methods.auto.search import Search
from acclimate.methods.auto.teaching import Teaching, teaching_for, trials
from acclimate.methods.base import Method
from acclimate.methods.folds import MIN_FOR_FOLDS
from acclimate.methods.site import Fitted, Site
from acclimate.model import Domain
from acclimate.support.files import discarding_last


@discarding_last()
def auto(site: Site) -> Fitted:
    denoiser = denoising.filter_for(site)
    return _best(site) if denoiser is None else denoising.behind(denoiser, site, _best)


def _best(site: Site) -> Fitted:
    search = Search(site)
    search.candidates += repairs(search)
    search.candidates += self_trained(search)
    teaching = teaching_for(search)
    if len(search.labelled) < MIN_FOR_FOLDS:
        taught, trial = (None, None) if teaching is None else _taught(search, teaching)
        chosen = taught or _without_labels(search)
        seen = {candidate: replace(candidate.seen, stats=None) for candidate in search.candidates}
        scores = {candidate.name: evidence.score(search, candidate) for candidate in seen}
        return replace(_fitted(search, like_the_base(search, chosen), seen, scores), teacher=trial)

    learnt = labels.learn(search, teaching)
    chosen, seen, trial = learnt.chosen, learnt.estimates, learnt.plan.trial
    if trial is not None and chosen.step not in (Step.HEAD, Step.TUNING):
        trial = trial.unless(trials.NOT_KEPT)
    scores = {candidate.name: _first_metric(estimate) for candidate, estimate in seen.items()}
    fitted = _fitted(search, calibrated(search, learnt), seen, scores)
    checked = search.labelled, seen[search.base]
    return replace(fitted, checked=checked, seen=seen[chosen], cross_validated=True, teacher=trial)


def _taught(search: Search, teaching: Teaching) -> tuple[Candidate | None, TeacherTrial]:
    """Return a candidate trained on the teacher's pseudo-labels (None if rejected), and the teacher's trial."""
    images, trial = teaching.without_labels()
    if trial.objection is not None:
        return None, trial

    def disagreement(candidate: Candidate) -> float:
        return float(trials.disagreement(candidate.seen, images.labels).mean())

    # The leader was chosen cautiously, without labels, and may be a collapsed base that trains poorly.
    leader = teaching.leader
    start = min(search.candidates, key=disagreement) if search.classifies else leader
    if search.can_train():
        taught = search.evaluated(Step.TEACHER, start, tuning.distil(search, start, images))
    else:
        taught = with_new_head(search, start, torch.arange(len(images)), images.labels)
    if disagreement(taught) >= disagreement(leader):
        return None, trial.unless(trials.NOT_LEARNT)
    # A teacher that only spreads the model's own answers is no witness to a narrower class mix.
    narrows = trials.only_echoes(search) and evidence.collapses(search, taught)
    if narrows or evidence.falls_behind(search, taught, leader):
        return None, trial.unless(trials.LOSES_ANSWERS)
    taught = replace(taught, seen=replace(taught.seen, taught=True))
    search.candidates.append(taught)
    return taught, trial


def _first_metric(seen: Observation) -> float | None:
    return next(iter(Snapshot.of(seen).metrics.values()))


def _without_labels(search: Search) -> Candidate:
    """Return the leader, with its head refitted to propagated pseudo-labels where neighbours share a class."""
    leader = evidence.leader(search)
    if leader is search.base:
        leader = evidence.proven_rehearsal(search) or leader
    if leader.step in evidence.SELF_TRAINING or not pseudo_labels.can_propagate(search, leader):
        return leader
    classes = pseudo_labels.without_labels(search, leader)
    smoothed = with_new_head(search, leader, torch.arange(len(classes)), classes)
    if smoothed is leader:
        return leader
    search.candidates.append(smoothed)
    return leader if evidence.collapses(search, smoothed) else smoothed


def _fitted(
    search: Search, best: Candidate, seen: Mapping[Candidate, Observation], scores: dict[str, float | None]
) -> Fitted:
    site = search.site
    settings = site.given.model_dump(mode="json", exclude={"device"}) | {"steps": 0}
    fitted = best.trained or Fitted(Domain(training={"backbone": "frozen", "settings": settings}))
    training = {**fitted.domain.training, "images": len(site.images)}
    return replace(
        fitted,
        domain=Domain(best.adapter, training, signature_of(search.model, site.images)),
        checked=(search.sample, search.base.seen),
        seen=best.seen,
        sampled=(search.sample, best.seen.outputs),
        chosen=best.name,
        candidates={candidate.name: verdict_of(seen[search.base], own)[0] for candidate, own in seen.items()},
        scores=scores,
        notes=(*fitted.notes, *advice(search, best)),
    )


AUTO = Method(auto, labels="optional", source="optional", trains_backbone=False, caution="")

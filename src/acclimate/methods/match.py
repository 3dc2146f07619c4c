"""Activation matching (ActMAD, Mirza et al. 2023; CFA, Kojima et al. 2022) against the source's profile."""

import math

from acclimate.methods.base import Method
from acclimate.methods.defaults import learning_rate_for
from acclimate.methods.site import Fitted, Site
from acclimate.objectives.matching import Matching
from acclimate.shift.profiling import measure_profile
from acclimate.summaries.profile import Profile
from acclimate.support import SOURCE
from acclimate.support.errors import InputError

STEPS, BATCH = 100, 32
EPOCHS, LEAST_STEPS, COSTLY_BATCH = 3, 15, 16  # for a costly network, where a step costs 2.5 passes over its images
RATE_SHARE, MOST_RATE = 1.0, 0.02
MIX_RATE = 0.3  # the mix must settle before the adapter has made up for it
CAUTION = "This method does harm where the site shows other things than the source, and not only in another way."


def match(site: Site, profile: Profile | None = None) -> Fitted:
    """Train the adapter to match `profile`, by default that of the site's source images or else the stored one."""
    profile = profile or _profile(site)
    start = site.adapter if site.start is None else site.start
    if not profile.layers or not [*start.parameters()]:
        raise InputError("match needs normalisation layers, and an adapter with something to train. Use auto.")
    budget = site.model.budget
    own = site.model.task.defaults.length
    size = (own and own.batch_size) or budget.images(BATCH, COSTLY_BATCH)
    affordable = min(STEPS, max(LEAST_STEPS, math.ceil(EPOCHS * len(site.images) / size)))
    usual = {
        "steps": budget.images(STEPS, affordable),
        "batch_size": size,
        "adapter_rate": min(MOST_RATE, learning_rate_for(start, RATE_SHARE)),
        "objective_rate": MIX_RATE,
        "statistics": "stored",  # the profile was measured under them, and a batch's would hide its class mix
    }
    objectives = [Matching(site.name, profile, site.model.net)]
    return site.fit(start, objectives, usual | dict(site.settings), site.images.without_labels(), site.checkpoint)


def _profile(site: Site) -> Profile:
    if site.source is not None:
        return measure_profile(site.model, site.source, site.runtime, site.given.seed)
    if stored := site.model.domain(SOURCE).profile:
        return Profile.restored(stored)
    raise InputError("match needs to know the model's own images: run `profile`, or give --source DATA.")


MATCH = Method(match, source="optional", trains_backbone=False, caution=CAUTION)

"""AdaBN (Li et al. 2016): the site's own means and variances, and no gradients."""

from acclimate.adapters import Norm
from acclimate.backbones.layers import is_frozen
from acclimate.engine.statistics import owned_layers
from acclimate.methods.base import SAME_CLASSES, Method, Recipe
from acclimate.methods.site import Fitted, Site
from acclimate.shift.alignment import align, under_mix
from acclimate.summaries.profile import Profile
from acclimate.support import SOURCE
from acclimate.support.errors import InputError

STATISTICS = Recipe(lambda site: [], steps=0, settings={"calibration": 8192, "prior": 16})
SAMPLE = 2048, 256  # images, for a cheap and for a costly network
NO_PROFILE = (
    "The network's batch norms are frozen, so their statistics are not those of its own images, and replacing them "
    "would break it. Run `profile` on some of those images first, or use auto with --source."
)


def adabn(site: Site) -> Fitted:
    if not owned_layers(site.model, site.name):
        raise InputError("adabn needs batch norm statistics, and this network has none. Use auto.")
    if not isinstance(site.adapter, Norm):
        raise InputError("adabn trains nothing, so it gives a norm adapter only.")
    if any(is_frozen(site.model.net.get_submodule(path)) for path in owned_layers(site.model, site.name)):
        return _shifted_statistics(site)
    return STATISTICS(site)


def _shifted_statistics(site: Site) -> Fitted:
    """Shift the statistics by the site's difference from the profile, since frozen ones are not the source's."""
    stored = site.model.domain(SOURCE).profile
    if stored is None:
        raise InputError(NO_PROFILE)
    profile = Profile.restored(stored)
    sample = site.images.shuffled(site.given.seed).take_windows(site.model.budget.images(*SAMPLE))
    layers = owned_layers(site.model, site.name)
    moved = align(site.model, site.adapter, sample, under_mix(profile, profile.shares), layers, site.runtime).adapter
    return site.fit(moved, [], {**site.settings, "steps": 0, "calibration": 0})


ADABN = Method(adabn, trains_backbone=False, caution=SAME_CLASSES)

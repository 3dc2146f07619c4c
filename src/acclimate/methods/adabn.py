"""AdaBN (Li et al. 2016): the site's own means and variances, and no gradients."""

from acclimate.adapters import Norm
from acclimate.engine.statistics import owned_layers
from acclimate.methods.base import SAME_CLASSES, Method, Recipe
from acclimate.methods.site import Fitted, Site
from acclimate.support.errors import InputError

STATISTICS = Recipe(lambda site: [], steps=0, settings={"calibration": 8192, "prior": 16})


def adabn(site: Site) -> Fitted:
    if not owned_layers(site.model, site.name):
        raise InputError("adabn needs batch norm statistics, and this network has none. Use auto.")
    if not isinstance(site.adapter, Norm):
        raise InputError("adabn trains nothing, so it gives a norm adapter only.")
    return STATISTICS(site)


ADABN = Method(adabn, trains_backbone=False, caution=SAME_CLASSES)

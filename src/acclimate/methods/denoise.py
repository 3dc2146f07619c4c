"""Fitting an input filter by itself: from the site's own images, or to undo a known corruption of others."""

from dataclasses import replace
from typing import cast

from torch import Tensor

from acclimate.adapters import Adapter, Filter
from acclimate.data.images import Images
from acclimate.methods.base import Method
from acclimate.methods.site import Fitted, Site
from acclimate.objectives.restoration import Corruption, Restoration, blind_spots
from acclimate.support.errors import InputError

SETTINGS = {"steps": 600, "batch_size": 16, "factor_rate": 0.02, "statistics": "stored"}
CAUTION = "This method does harm where the images have fine detail and little noise."


def restore(site: Site, start: Adapter, images: Images, corrupt: Corruption) -> Fitted:
    """Train the filter of `start` to restore `images` from their corrupted copies."""

    def filtered(images: Tensor) -> Tensor:
        return cast(Filter, site.model.adapter(site.name)).front().on_pixels(images)  # the copy that `fit` trains

    objective = Restoration(site.name, filtered, corrupt)
    settings = SETTINGS | dict(site.settings) | {"calibration": 0}
    return replace(site, backbone="frozen").fit(start, [objective], settings, images.without_labels(), site.checkpoint)


def denoise(site: Site) -> Fitted:
    if not isinstance(site.adapter, Filter):
        raise InputError("denoise trains an input filter. Add --kind filter.")
    return restore(site, site.start or site.adapter, site.images, blind_spots)


DENOISE = Method(denoise, trains_backbone=False, caution=CAUTION)

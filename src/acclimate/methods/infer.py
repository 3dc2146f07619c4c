"""`infer`: an adapter without labels or gradients, mixed from those that the model already has."""

from dataclasses import replace

import numpy as np
import torch

from acclimate.adapters import Adapter, Norm, make_adapter
from acclimate.backbones.layers import all_tensors
from acclimate.engine.inputs import signature_of
from acclimate.methods.base import SAME_CLASSES, Method, Recipe
from acclimate.methods.site import Fitted, Site
from acclimate.summaries.gaussian import shortest_mix
from acclimate.support import SOURCE
from acclimate.support.errors import InputError

STATISTICS = Recipe(lambda site: [], steps=0, settings={"prior": 16})


def convex_weights(points: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """w ≥ 0 with Σw = 1 that minimises ‖Σ w_i·points_i − wanted‖. Among equals, it prefers near points."""
    offsets = (points - wanted).T
    weights = shortest_mix(np.vstack([offsets, np.diag(0.1 * np.linalg.norm(offsets, axis=0))]))
    return weights / weights.sum()


def infer(site: Site) -> Fitted:
    """Average the bank's adapters, weighted so that their signatures match the site's, then re-estimate statistics."""
    weights = _weights(site)
    mixed = site.model.built(_owning_heads(site, [name for name, weight in weights.items() if weight > 0]))
    shared = all_tensors(site.model.net)
    members = [(weight, shared | site.model.domain(name).tensors()) for name, weight in weights.items()]
    with torch.no_grad():
        for key, tensor in mixed.tensors().items():
            tensor.copy_(torch.stack([weight * own[key] for weight, own in members]).sum(0))
    fitted = STATISTICS(replace(site, adapter=mixed))
    return replace(fitted, weights={name: weight for name, weight in weights.items() if weight > 0})


def _owning_heads(site: Site, names: list[str]) -> Adapter:
    """Return the site's adapter, with a head if any of `names` has one: scales tuned with a head need that head."""
    if any(site.model.adapter(name).options().get("head") for name in names if name != SOURCE):
        return make_adapter("norm", site.adapter.options() | {"head": True})
    return site.adapter


def _weights(site: Site) -> dict[str, float]:
    if not site.bank:
        raise InputError("infer mixes adapters that you already have: give them with --from ADAPTER.")
    if not isinstance(site.adapter, Norm):
        raise InputError("infer trains nothing, so it gives a norm adapter only.")
    names = [*site.bank, SOURCE] if site.model.domain(SOURCE).signature else site.bank
    domains = {name: site.model.domain(name) for name in names}
    signatures = []
    for name, domain in [*domains.items(), (site.name, None)]:
        if domain and not isinstance(domain.adapter, Norm | None):
            raise InputError(f"infer mixes norm adapters only, and '{name}' is of another kind.")
        if (signature := domain.signature if domain else signature_of(site.model, site.images)) is None:
            raise InputError(f"infer needs to know what the images of '{name}' look like, and it has seen none.")
        signatures.append(signature)
    # Each trait counts by how far it tells the domains apart, against how much it varies within them.
    deviation = torch.stack([signature.triangle().norm(dim=1) for signature in signatures]).mean(0).numpy()
    *points, wanted = (np.array(signature.mean) / deviation for signature in signatures)
    return dict(zip(domains, convex_weights(np.array(points), wanted).tolist(), strict=True))


INFER = Method(infer, trains_backbone=False, caution=SAME_CLASSES)

"""`infer`: an adapter without labels or gradients, mixed from those that the model already has."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import nnls

from acclimate.core import SOURCE
from acclimate.core.sites import all_tensors
from acclimate.data.images import Images
from acclimate.data.signature import Signature
from acclimate.engine.loop import sign
from acclimate.errors import InputError
from acclimate.model import Adaptable


def convex_weights(points: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """w ≥ 0 with Σw = 1 that minimises ‖Σ w_i·points_i − wanted‖. Among equals, it prefers near points."""
    offsets = (points - wanted).T
    nearness = np.diag(0.1 * np.linalg.norm(offsets, axis=0))
    weights = nnls(np.vstack([offsets, nearness, np.ones(len(points))]), np.eye(1, sum(offsets.shape) + 1)[0, ::-1])[0]
    return weights / weights.sum()


@torch.no_grad()
def blend(model: Adaptable, domain: str, images: Images, bank: Sequence[str]) -> dict[str, float]:
    """Give the domain the mix of the bank's tensors under which their signatures best match its own."""
    if not bank:
        raise InputError("infer mixes adapters that you already have: give them with --from ADAPTER.")
    sign(model, domain, images)
    for name in (*bank, domain):
        if name != SOURCE and model._adapter(name).kind != "norm":
            raise InputError(f"infer mixes norm adapters only, and '{name}' is of another kind.")
        if name not in model._signatures:
            raise InputError(f"infer needs to know what the images of '{name}' look like, and it has seen none.")
    names = list(dict.fromkeys([*bank, *({SOURCE} & model._signatures.keys())]))
    signatures: list[Signature] = [model._signatures[name] for name in (*names, domain)]
    # Each trait counts by how far it tells the domains apart, against how much it varies within them.
    spread = torch.stack([signature.triangle().norm(dim=1) for signature in signatures]).mean(0).numpy()
    *points, wanted = (np.array(signature.mean) / spread for signature in signatures)
    weights = convex_weights(np.array(points), wanted).tolist()

    shared = all_tensors(model.net)
    sources = [shared | model._own(name) for name in names]
    for key, tensor in model._own(domain).items():
        tensor.copy_(torch.stack([weight * own[key] for weight, own in zip(weights, sources, strict=True)]).sum(0))
    return {name: weight for name, weight in zip(names, weights, strict=True) if weight > 0}

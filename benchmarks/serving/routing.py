"""How often `--domain auto` sends an image to its own site, beside the same routing on the network's early features.

Prints the table in docs/results-serving.md. Needs timm and $ACCLIMATE_DATA. Each site is described from one half of
up to 480 images, and the other half is routed.
"""

import os
from pathlib import Path

import torch
from sklearn.covariance import LedoitWolf

import acclimate
from acclimate.backbones.layers import norm_layers
from acclimate.data.preprocessing import normalise
from acclimate.engine.inputs import load_inputs
from acclimate.summaries.signature import Signature, route
from acclimate.summaries.traits import traits
from benchmarks.small.networks import network

ROOT, IMAGES = Path(os.environ["ACCLIMATE_DATA"]), 480
FLEETS = {
    "SVHN, MNIST, USPS": (("report", "svhn", "plain"), ["svhn:test", "mnist:test", "usps:test"]),
    "Blood cells from `pbc`, `bccd`, `raabin`": (
        ("report", "pbc", "plain"),
        [ROOT / "blood" / lab / "test" for lab in ("pbc", "bccd", "raabin")],
    ),
    "Office-31's `amazon`, `dslr`, `webcam`": (
        ("report", "amazon", "resnet18.a1_in1k"),
        [ROOT / "office31" / s for s in ("amazon", "dslr", "webcam")],
    ),
}


@torch.no_grad()
def early_features(model, images):
    """Each channel's mean and log deviation, as it enters the first normalisation layer."""
    seen = []

    def keep(_, args):
        seen.append(torch.cat([args[0].mean((2, 3)), (args[0].std((2, 3)) + 1e-4).log()], dim=1))

    with next(iter(norm_layers(model.net)))[1].register_forward_pre_hook(keep):
        for batch in images.split(32):
            model.net.eval()(normalise(batch, model.preprocessing))
    return torch.cat(seen).double()


def by_traits(model, known, new):
    signatures = {site: Signature.of(traits(images)) for site, images in enumerate(known)}
    return [torch.tensor(route(images, signatures, -1)) for images in new]


def by_features(model, known, new):
    features = [early_features(model, images) for images in known]
    scale = torch.cat(features).std(0) + 1e-9
    gaussians = [LedoitWolf().fit(values / scale) for values in features]

    def likeliest(values):
        costs = [torch.tensor(g.mahalanobis(values)) + torch.tensor(g.covariance_).logdet() for g in gaussians]
        return torch.stack(costs).argmin(0)

    return [likeliest(early_features(model, images) / scale) for images in new]


def main():
    print("| Images that reach their own site, % | Pixel traits | Early features |\n|---|---|---|")
    for title, (trained, sites) in FLEETS.items():
        model = network(*trained)
        loaded = [load_inputs(model, acclimate.Data(site, limit=IMAGES), labelled=False, seed=0) for site in sites]
        known, new = zip(*(torch.cat(list(images.shuffled(0).batches(64))).chunk(2) for images in loaded), strict=True)
        cells = [
            ", ".join(
                f"{100 * (routes == site).double().mean():.0f}" for site, routes in enumerate(way(model, known, new))
            )
            for way in (by_traits, by_features)
        ]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

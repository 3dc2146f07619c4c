"""Residual parameter transfer against shared weights (Rozantsev et al. 2018), and accuracy against adapter size."""

from acclimate.studies.base import Layout
from acclimate.studies.config import QUICK, Config, Domain, Profiles
from acclimate.studies.records import SOURCE_ONLY, Grid
from acclimate.studies.transfer_report import UNPRUNED, describe
from acclimate.studies.trials import Trial, TrialStudy, selected
from acclimate.support.errors import InputError

PROFILES: Profiles = {
    "quick": QUICK | {"train": {"steps": 10, "batch_size": 16}, "adapt": {"steps": 2, "batch_size": 8}},
    "cpu": {"repeated": ["svhnet", "lenet"]},
    "paper": {"net": "digit", "train": {"steps": 20_000}, "adapt": {"steps": 20_000, "batch_size": 64}},
}
NOISE = "salt-pepper:0.36"
# Each net's loss, and the settings that its shared and its transferred weights both take.
PAIRS: dict[str, tuple[str, dict[str, float]]] = {
    "svhnet": ("rman", {"steps": 800, "backbone_rate": 1e-4, "objective_rate": 3e-3}),
    "lenet": ("dann-logits", {"steps": 3000, "backbone_rate": 3e-4}),
}
RANKS = (2, 8, 32)
TRAINING: dict[str, dict[str, float]] = {"lenet": {"steps": 5000}, "svhnet": {"backbone_rate": 5e-4}}


def trials(grid: Grid) -> list[Trial]:
    if grid.net is None:
        short = {"steps": 400}
        return [
            Trial(SOURCE_ONLY),
            Trial("supervised", settings=short),
            Trial("supervised", "frozen", "filter", settings=short),
            *(Trial("supervised", "frozen", "residual", f, {"form": f}, short) for f in ("parallel", "series")),
            *(Trial("supervised", "frozen", "transfer", f"rank {r}", {"rank": r}, short) for r in RANKS),
        ]
    method, settings = PAIRS[grid.net]
    return [
        Trial(SOURCE_ONLY),
        Trial(method, "joint", settings=settings),
        Trial(method, "joint", "transfer", settings=settings),
        Trial(method, "joint", "transfer", UNPRUNED, {"penalty": 0}, settings),
    ]


def layout(config: Config) -> Layout:
    if config.domains or config.sources:
        raise InputError("The transfer study runs on SVHN and MNIST only. Remove the domains from its file.")
    domains = {"svhn": Domain.named("svhn"), "mnist": Domain.named("mnist"), NOISE: Domain.named("svhn", NOISE)}
    grids = [Grid(name=net, source="svhn", domains=("svhn", "mnist"), net=net) for net in PAIRS]
    grids += [Grid(name=f"sizes on {name}", source="svhn", domains=("svhn", name)) for name in ("mnist", NOISE)]
    return domains, selected(config, grids)


STUDY = TrialStudy(profiles=PROFILES, layout=layout, describe=describe, trials=trials, training=TRAINING)

"""The transfer matrix between digit sets (Schneider et al. 2018, Fig. 2 and S7), or between any domains."""

from acclimate.studies.base import Layout
from acclimate.studies.config import PAPER_SETTINGS, QUICK, Config, Domain, Profiles
from acclimate.studies.digits_report import describe
from acclimate.studies.matrix import MatrixStudy
from acclimate.studies.records import REFERENCE, Grid
from acclimate.studies.workspace import synthetic
from acclimate.support.errors import InputError, listing

# 100 epochs, each as long as the smallest set, USPS.
PAPER = PAPER_SETTINGS | {"steps": 11_400}
PROFILES: Profiles = {
    "quick": QUICK,
    "cpu": {"train": {"steps": 1600}, "adapt": {"steps": 300}},
    "paper": {"net": "digit", "joint": True, "train": PAPER, "adapt": PAPER},
}
STRONGEST_NOISE = ("gaussian:0.3", "salt-pepper:0.36")


def layout(config: Config) -> Layout:
    if len(config.domains) == 1:
        raise InputError("A transfer matrix needs at least two domains.")
    standard = {name: Domain.named(name) for name in ("mnist", "usps", synthetic(), "svhn")}
    domains = config.domains or standard
    sources = tuple(dict.fromkeys(config.sources or domains))
    if unknown := [name for name in sources if name not in domains]:
        raise InputError(f"The source '{unknown[0]}' is not among the domains: {listing(domains)}.")
    grids = tuple(Grid(name=f"from {source}", source=source, domains=tuple(domains)) for source in sources)
    if config.domains or "svhn" not in sources:
        return domains, grids
    noisy = {noise: standard["svhn"].model_copy(update={"noise": noise}) for noise in STRONGEST_NOISE}
    return domains | noisy, (*grids, Grid(name=REFERENCE, source="svhn", domains=("svhn", *noisy)))


STUDY = MatrixStudy(profiles=PROFILES, layout=layout, describe=describe)

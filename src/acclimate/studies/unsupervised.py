"""Every solver under one protocol (Schneider et al. 2018, Fig. 4), in its published form and as an adapter."""

from acclimate.studies.base import Layout
from acclimate.studies.config import QUICK, Config, Domain, Profiles
from acclimate.studies.records import SOURCE_ONLY, Grid
from acclimate.studies.trials import Trial, TrialStudy, selected
from acclimate.studies.unsupervised_report import describe
from acclimate.studies.workspace import synthetic
from acclimate.support.errors import InputError, listing

PAPER_RATES = {"backbone_rate": 3e-4, "objective_rate": 3e-4}
PROFILES: Profiles = {
    "quick": QUICK | {"adapt": {"steps": 4, "batch_size": 16, "calibration": 64}},
    "cpu": {"repeated": ["svhn to mnist"]},
    # The paper does not confirm its length; this is ten epochs of SVHN.
    "paper": {
        "net": "digit-printed",
        "train": {"steps": 11_450},
        "adapt": {"steps": 22_900, "batch_size": 32, "schedule": "constant"} | PAPER_RATES,
    },
}
NOISE = "salt-pepper:0.15"
SOLVERS = ("dann", "rman", "coral", "associative", "self-ensembling", "vada", "dirt-t")
TRIALS = [Trial(SOURCE_ONLY), Trial("adabn"), *(Trial(name, b) for name in SOLVERS for b in ("joint", "frozen"))]


def layout(config: Config) -> Layout:
    if domains := config.domains:
        sources = config.sources or tuple(domains)[:1]
        if len(domains) < 2 or not set(sources) <= set(domains):
            raise InputError(f"The study needs a source and a target among its domains: {listing(domains)}.")
        pairs = [(source, target) for source in sources for target in domains if target != source]
    else:
        drawn = synthetic()
        domains = {name: Domain.named(name) for name in ("svhn", "mnist", drawn)}
        domains |= {f"noisy {name}": Domain.named(name, NOISE) for name in ("svhn", drawn)}
        pairs = [("svhn", "mnist"), ("svhn", "noisy svhn"), (drawn, f"noisy {drawn}"), (drawn, "svhn")]
    grids = selected(config, [Grid(name=f"{a} to {b}", source=a, domains=(a, b)) for a, b in pairs])
    return {name: domains[name] for grid in grids for name in grid.domains}, grids


STUDY = TrialStudy(profiles=PROFILES, layout=layout, describe=describe, trials=lambda grid: TRIALS)

"""The noise grids (Schneider et al. 2018, Fig. 3 and S1 to S6)."""

from acclimate.studies.base import Layout
from acclimate.studies.config import PAPER_SETTINGS, QUICK, Config, Domain, Profiles
from acclimate.studies.matrix import MatrixStudy
from acclimate.studies.noise_report import describe
from acclimate.studies.records import REFERENCE, Grid
from acclimate.studies.workspace import unavailable
from acclimate.support.errors import InputError

PROFILES: Profiles = {
    "quick": QUICK | {"compare": False},
    # Stronger decay and many small steps adapt furthest in the time.
    "cpu": {
        "compare": False,
        "test_images": 1000,
        "train": {"steps": 1600, "weight_decay": 0.5},
        "adapt": {"steps": 1000, "batch_size": 32, "adapter_rate": 0.15, "betas": [0.95, 0.99]},
    },
    # The paper reports epoch 90, of 1,145 steps each.
    "paper": {"compare": False, "net": "digit", "joint": True, "train": PAPER_SETTINGS | {"steps": 103_050}},
}


# In the authors' code, the first level of either family is faint Gaussian noise.
FAINT = "gaussian:0.001"
LEVELS = {
    "gaussian": (0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3),
    "salt-pepper": (0.0025, 0.01, 0.05, 0.1, 0.15, 0.2, 0.25, 0.36),
}


def layout(config: Config) -> Layout:
    own = list(config.domains.values())
    if len(own) > 1 or config.sources or config.compare or any(domain.noise for domain in own):
        raise InputError(
            "The noise study takes one clean domain, and neither sources nor compare. "
            "For a list of domains, run the digits study with this file."
        )
    clean = own[0] if own else Domain.named("svhn")
    domains: dict[str, Domain] = {}
    grids = []
    for family, levels in LEVELS.items():
        names = (FAINT, *(f"{family}:{level}" for level in levels))
        domains |= {name: clean.model_copy(update={"noise": name}) for name in names}
        grids.append(Grid(name=f"{family} from low", source=names[0], domains=names))
        grids.append(Grid(name=f"{family} from high", source=names[-1], domains=names))

    # The first claim compares noise with other digit sets. The grids do not need them, so they are optional.
    others = [name for name in ("mnist", "usps") if not (unavailable(f"{name}:train") or unavailable(f"{name}:test"))]
    if others and not own:
        domains |= {name: Domain.named(name) for name in others}
        grids.append(Grid(name=REFERENCE, source=FAINT, domains=(FAINT, *others)))
    return domains, tuple(grids)


STUDY = MatrixStudy(profiles=PROFILES, layout=layout, describe=describe, statistics=("stored", "batch"))

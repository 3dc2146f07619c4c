"""Losses for `acclimate.fit`. Combine them freely, or subclass `Objective`."""

from acclimate.objectives.adversarial import Dann, Rman
from acclimate.objectives.associative import Associative
from acclimate.objectives.base import Objective
from acclimate.objectives.consistency import Consistency
from acclimate.objectives.coral import Coral
from acclimate.objectives.during import During
from acclimate.objectives.ensembling import SelfEnsembling
from acclimate.objectives.entropy import Entropy, InfoMax
from acclimate.objectives.passes import Passes
from acclimate.objectives.shot import Shot
from acclimate.objectives.supervised import Supervised
from acclimate.objectives.vat import Anchor, Vat

__all__ = [
    "Anchor",
    "Associative",
    "Consistency",
    "Coral",
    "Dann",
    "During",
    "Entropy",
    "InfoMax",
    "Objective",
    "Passes",
    "Rman",
    "SelfEnsembling",
    "Shot",
    "Supervised",
    "Vat",
]

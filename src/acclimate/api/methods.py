"""The methods of `adapt`: each is a list of objectives with its default settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from acclimate.core import SOURCE
from acclimate.errors import InputError, listing
from acclimate.objectives import (
    Anchor,
    Associative,
    Consistency,
    Coral,
    Dann,
    During,
    Entropy,
    InfoMax,
    Objective,
    Rman,
    SelfEnsembling,
    Shot,
    Supervised,
    Vat,
)
from acclimate.objectives.augment import augment

SAME_CLASSES = "This method does harm where the class mix differs from the source's."
EVEN_CLASSES = "This method does harm where some classes are rare or absent."


@dataclass(frozen=True)
class Method:
    objectives: Callable[[str], list[Objective]]  # from the target's name
    steps: int
    settings: Mapping[str, Any] = field(default_factory=dict)
    labelled: bool = False
    needs_source: bool = False
    caution: str = EVEN_CLASSES


def solver(objectives: Callable[[str], list[Objective]], steps: int, **settings: Any) -> Method:
    """A method that also sees the source. Its classes are drawn evenly, or their mix would give the domain away."""
    return Method(objectives, steps, {"balance": True, **settings}, needs_source=True)


def associative(target: str) -> list[Objective]:
    return [Supervised(SOURCE), Associative(target, visit=0.5, temperature=0.1)]


def self_ensembling(target: str) -> list[Objective]:
    # Short runs need more weight and a lower threshold than the published 300 epochs.
    return [Supervised(SOURCE, augment=augment), SelfEnsembling(target, weight=30, balance=0.02, threshold=0.8)]


def vada(target: str) -> list[Objective]:
    # The published weight of 0.01 goes with 80,000 steps.
    return [
        Supervised(SOURCE),
        Vat(SOURCE),
        Dann(target, weight=0.3),
        Vat(target, weight=0.3),
        Entropy(target, weight=0.3),
    ]


def dirt_t(target: str, switch: float = 0.7) -> list[Objective]:
    """VADA, then its target terms alone, held close to a teacher."""
    first = [During(objective, end=switch) if SOURCE in objective.domains else objective for objective in vada(target)]
    return [*first, During(Anchor(target, weight=0.3), start=switch)]


ADVERSARIAL = (0.5, 0.99)  # Adam's betas: less momentum, as the opponent keeps moving
METHODS = {
    "supervised": Method(lambda t: [Supervised(t)], steps=1100, labelled=True),
    "auto": Method(lambda t: [], 0, caution=""),  # a search among others: see auto.py
    "adabn": Method(lambda t: [], 0, {"calibration": 8192, "prior": 16}, caution=SAME_CLASSES),
    "infer": Method(lambda t: [], 0, {"prior": 16}, caution=SAME_CLASSES),
    "tent": Method(lambda t: [Entropy(t)], 300, {"adapter_rate": 5e-3}, caution=SAME_CLASSES),
    "infomax": Method(lambda t: [InfoMax(t)], 600),
    "shot": Method(lambda t: [InfoMax(t), Shot(t)], 600),
    "consistency": Method(lambda t: [Consistency(t)], 1000, {"batch_size": 32}),
    "dann": solver(lambda t: [Supervised(SOURCE), Dann(t)], 1200, betas=ADVERSARIAL),
    "rman": solver(lambda t: [Supervised(SOURCE), Rman(t)], 1200, betas=ADVERSARIAL),
    "coral": solver(lambda t: [Supervised(SOURCE), Coral(t, relative=True)], 1200),
    "associative": solver(associative, 600, batch_size=100),
    "self-ensembling": solver(self_ensembling, 1000, average=0.99),
    "vada": solver(vada, 800, batch_size=32, betas=ADVERSARIAL, average=0.99),
    "dirt-t": solver(dirt_t, 900, batch_size=32, betas=ADVERSARIAL, average=0.99, teacher_every=50),
}


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise InputError(f"Unknown method '{name}'. The methods are: {listing(METHODS, most=20)}.")
    return METHODS[name]

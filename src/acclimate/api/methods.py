"""The methods of `adapt`: each is a list of objectives with its default settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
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
from acclimate.objectives.augment import distort

Objectives = Callable[[str], list[Objective]]  # from the target's name

SAME_CLASSES = "This method does harm where the class mix differs from the source's."
EVEN_CLASSES = "This method does harm where some classes are rare or absent."


@dataclass(frozen=True)
class Method:
    objectives: Objectives
    steps: int
    settings: Mapping[str, Any] = field(default_factory=dict)
    adapter_only: Objectives | None = None  # replaces `objectives` unless the run is joint
    rate: float = 1.0  # times the adapter's usual rate; at the whole of it, an adapter outruns a discriminator
    labelled: bool = False
    needs_source: bool = False
    caution: str = EVEN_CLASSES


def solver(
    objectives: Objectives, steps: int, rate: float = 0.4, adapter_only: Objectives | None = None, **settings: Any
) -> Method:
    """A method that also sees the source. Its classes are drawn evenly, or their mix would give the domain away."""
    usual = {"balance": True, "batch_size": 32, "backbone_rate": 3e-3}
    return Method(objectives, steps, usual | settings, adapter_only, rate, needs_source=True)


def coral(target: str) -> list[Objective]:
    return [Supervised(SOURCE), Coral(target, weight=2, relative=True)]


def associative(target: str) -> list[Objective]:
    return [Supervised(SOURCE), Associative(target, walker=2, visit=1, temperature=0.1)]


def self_ensembling(target: str) -> list[Objective]:
    # The teacher has the easier image, so that it stays ahead of the student in a run of less than one epoch.
    views: dict[str, Any] = {"augment": partial(distort, warp=1.5, noise=1), "teacher_augment": distort}
    return [
        Supervised(SOURCE, augment=partial(distort, noise=3)),
        SelfEnsembling(target, weight=2, balance=0.3, threshold=0, temperature=0.5, **views),
    ]


def vada(target: str, joint: bool = True) -> list[Objective]:
    """The published weight of 0.01 goes with 80,000 steps.

    Only the source's cross-entropy stops entropy from merging the classes, and it cannot reach an adapter.
    """
    confident = Entropy(target, weight=0.3) if joint else InfoMax(target)
    return [Supervised(SOURCE), Vat(SOURCE), Dann(target, weight=0.3), Vat(target, weight=0.3), confident]


def dirt_t(target: str, joint: bool = True, switch: float = 0.5) -> list[Objective]:
    """VADA, then its target terms alone, with more smoothing, held close to a teacher."""
    second = [Vat(target, radius=0.08), InfoMax(target), Anchor(target, weight=0.3)]
    return [
        *(During(part, end=switch) for part in vada(target, joint)),
        *(During(part, start=switch) for part in second),
    ]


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
    "dann": solver(lambda t: [Supervised(SOURCE), Dann(t)], 600, rate=0.2, betas=ADVERSARIAL),
    "dann-logits": solver(lambda t: [Supervised(SOURCE), Dann(t, logits=True)], 600, rate=0.2, betas=ADVERSARIAL),
    "rman": solver(lambda t: [Supervised(SOURCE), Rman(t)], 600, rate=0.2, betas=ADVERSARIAL),
    "coral": solver(coral, 500, rate=0.2, batch_size=64),
    "associative": solver(associative, 400, batch_size=100, backbone_rate=5e-3),
    "self-ensembling": solver(self_ensembling, 1400, backbone_rate=4e-3, average=0.98),
    "vada": solver(vada, 600, adapter_only=partial(vada, joint=False), betas=ADVERSARIAL, average=0.98),
    "dirt-t": solver(
        dirt_t, 800, adapter_only=partial(dirt_t, joint=False), betas=ADVERSARIAL, average=0.98, teacher_every=50
    ),
}


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise InputError(f"Unknown method '{name}'. The methods are: {listing(METHODS, most=20)}.")
    return METHODS[name]

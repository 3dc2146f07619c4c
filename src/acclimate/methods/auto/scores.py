"""What can be seen of a candidate without labels. Each score is a pure function of it and the base."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.backbones.moments import Moments
from acclimate.evaluation.verdict import reliability, separation
from acclimate.methods.auto.neighbours import nearest
from acclimate.shift.alignment import Reference, mean_shift
from acclimate.tasks.records import Decisions, entropy

MOST = 1024  # decisions, as finding neighbours is quadratic
NEIGHBOURS = 5
VARIETY = 0.3  # its weight in `clarity`


def of_layers(moments: Mapping[str, Moments], reference: Reference) -> dict[str, float]:
    """How far the first layer and the later half lie from the source, in deviations."""
    layers = [(path, reference[path]) for path in moments if path in reference]
    if not layers:
        return {}
    first = mean_shift(moments, dict(layers[:1]))
    return {"first shift": first, "late shift": mean_shift(moments, dict(layers[len(layers) // 2 :]))}


def of_decisions(decisions: Decisions, base: Decisions, pixels: Tensor) -> dict[str, float]:
    """Right answers follow the groups that the images form, also in spaces that the candidate could not shape."""
    own = _thinned(decisions)
    unchanged = _thinned(base).features
    return {
        "separation": reliability(own) * separation(unchanged, own.classes),
        "coherence": coherence(own.features, own.classes),
        "pixel coherence": coherence(pixels[_rows(len(pixels))], own.classes),
        "entropy": _unsure(own),
        "variety": _variety(own),
        "evenness": float(torch.special.entr(own.mix).sum()) / math.log(min(own.logits.shape)),
        "commonest": float(own.mix.max()),
    }


def clarity(decisions: Decisions) -> float:
    """For masks, where neighbours say nothing: sure answers in many classes, which part the features."""
    parted = reliability(decisions) * separation(decisions.features, decisions.classes)
    return parted - _unsure(decisions) + VARIETY * _variety(decisions)


def of_changes(decisions: Decisions, base: Decisions, witness: Decisions | None) -> dict[str, float]:
    """Among the changed answers, the new class's lead over the old: with neighbours, in the mix, for a witness."""
    new = _thinned(decisions)
    old = _thinned(base)
    rows = (new.classes != old.classes).nonzero()[:, 0]

    def lead(probabilities: Tensor) -> float:
        leads = probabilities[rows, new.classes[rows]] - probabilities[rows, old.classes[rows]]
        return float(leads.sum()) / max(1, len(rows))

    return {
        "votes": lead(F.embedding_bag(_neighbours(new.features), new.probabilities, mode="mean")),
        "share": lead(new.mix.expand_as(new.logits)),
        "witness": 0.0 if witness is None else lead(_thinned(witness).probabilities),
        "classes": new.logits.shape[1],
    }


def coherence(features: Tensor, classes: Tensor) -> float:
    """The share of each row's nearest neighbours that have its class."""
    return float((classes[_neighbours(features)] == classes[:, None]).float().mean())


def _unsure(decisions: Decisions) -> float:
    return float(entropy(decisions.logits).mean()) / math.log(decisions.logits.shape[1])


def _variety(decisions: Decisions) -> float:
    """The nuclear norm of the probabilities, as a share of its most. It is high for sure answers in many classes."""
    count, classes = decisions.logits.shape
    return float(torch.linalg.matrix_norm(decisions.probabilities, "nuc")) / math.sqrt(count * min(count, classes))


def _neighbours(features: Tensor) -> Tensor:
    return nearest(features, min(NEIGHBOURS, len(features) - 1))


def _rows(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:MOST]


def _thinned(decisions: Decisions) -> Decisions:
    rows = _rows(len(decisions.logits))
    return Decisions(decisions.logits[rows], decisions.features[rows], decisions.per_image)

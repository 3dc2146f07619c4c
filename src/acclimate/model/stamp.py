"""Which base an adapter belongs to. The same weights under other classes or another input scale are another base."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from acclimate.backbones.layers import digest
from acclimate.data.preprocessing import Preprocessing
from acclimate.support.schema import Schema

REMEDY = "Use that model, or adapt this one, with --start to save time."


class Meaning(Schema):
    """Hashes of a base model's class names, class order and input normalisation. Each is None if unknown."""

    classes: str | None = None
    order: str | None = None
    normalisation: str | None = None

    @classmethod
    def of(cls, classes: Sequence[str], wanted: Preprocessing | None) -> "Meaning":
        scaling = None
        if wanted is not None:
            each = [
                [round(values[c % len(values)], 3) for c in range(wanted.channels)]
                for values in (wanted.mean, wanted.std)
            ]
            scaling = _short([*each, wanted.bgr])
        return cls(classes=_short(sorted(classes)), order=_short(classes), normalisation=scaling)

    def mismatch(self, other: "Meaning") -> str | None:
        """Describe a mismatch in class order or normalisation, or return None. Renamed classes are no mismatch."""
        if self.classes is not None and self.classes == other.classes and self.order != other.order:
            return "its classes in another order"
        if None not in (self.normalisation, other.normalisation) and self.normalisation != other.normalisation:
            return "another normalisation of its inputs (mean, std or channel order)"
        return None


@dataclass
class Stamp:
    """A hash of the weights that a domain was fitted on or loaded onto. Running statistics are left out: a pass in
    training mode changes them, and the adapter has its own."""

    weights: str
    dtypes: set[torch.dtype]
    meaning: Meaning
    checked: list[tuple[int, int]] = field(default_factory=list)  # the `_writes` at which they were last the same

    @classmethod
    def of(cls, net: nn.Module, meaning: Meaning) -> "Stamp":
        return cls(_weights(net), {p.dtype for p in net.parameters()}, meaning, _writes(net))

    def fits(self, net: nn.Module, thorough: bool = False) -> bool:
        """Return whether the weights are unchanged. A network that was cast to another dtype always passes.

        Hashing is slow, so unless `thorough` it is done only after a parameter was replaced or written to.
        """
        writes = _writes(net)
        if (writes == self.checked and not thorough) or self.dtypes != {p.dtype for p in net.parameters()}:
            return True
        if _weights(net) != self.weights:
            return False
        self.checked = writes
        return True


def _weights(net: nn.Module) -> str:
    return digest(dict(net.named_parameters()))


def _writes(net: nn.Module) -> list[tuple[int, int]]:
    return [(id(p), 0 if p.is_inference() else p._version) for p in net.parameters()]


def _short(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]

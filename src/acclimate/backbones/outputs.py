"""What a network returns."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from acclimate.support.errors import InputError, listing

Key = str | int | None


class Outputs(NamedTuple):
    """The network's raw outputs N×K, which are logits unless it regresses, and its features N×D. Both are float32."""

    logits: Tensor
    features: Tensor

    def detach(self) -> "Outputs":
        return Outputs(self.logits.detach(), self.features.detach())


def tensors_in(result: Any) -> dict[Key, Tensor]:
    """The tensors that a `forward` returned: alone, or in a mapping, a sequence or an object."""
    parts: Mapping[Any, Any]
    if isinstance(result, Tensor):
        parts = {None: result}
    elif isinstance(result, Mapping):
        parts = result
    elif hasattr(result, "logits"):
        parts = {"logits": result.logits}
    elif isinstance(result, tuple | list):
        parts = dict(enumerate(result))
    elif dataclasses.is_dataclass(result):
        parts = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    else:
        parts = {}
    return {key: part for key, part in parts.items() if isinstance(part, Tensor)}


def check_outputs(values: Tensor, domains: Iterable[str]) -> Tensor:
    if not values.isfinite().all():
        names = listing(map(repr, dict.fromkeys(domains)))
        raise InputError(f"The network gives NaN or infinite outputs for {names}. Check its weights for NaN.")
    return values


def pooled(activations: Tensor) -> Tensor:
    """N×D, as the mean over the tokens of N×T×D or over the positions of N×D×H×W."""
    if activations.ndim == 3:
        return activations.mean(1)
    return activations.flatten(2).mean(2) if activations.ndim > 3 else activations.reshape(len(activations), -1)

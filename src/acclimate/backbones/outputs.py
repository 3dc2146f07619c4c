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
    """The tensors that a `forward` returned: alone, or in a mapping, a sequence or an object.

    Those that lie deeper come last, under keys such as "1.0".
    """
    if isinstance(result, Tensor):
        return {None: result}
    parts = _parts(result)
    found: dict[Key, Tensor] = {key: part for key, part in parts.items() if isinstance(part, Tensor)}
    for key, part in parts.items():
        if isinstance(part, Mapping | tuple | list):
            found |= {f"{key}.{inner}": tensor for inner, tensor in tensors_in(part).items()}
    return found


def _parts(result: Any) -> Mapping[Any, Any]:
    if isinstance(result, Mapping):
        return result
    if hasattr(result, "_asdict"):
        return result._asdict()
    if isinstance(result, tuple | list):
        return dict(enumerate(result))
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return {"logits": result.logits} if hasattr(result, "logits") else getattr(result, "__dict__", {})


def as_rows(outputs: Tensor) -> Tensor:
    """In float32, and with an axis for the outputs even if there is only one."""
    return outputs.float() if outputs.ndim > 1 else outputs.float()[:, None]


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

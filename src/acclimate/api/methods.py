"""The methods of `adapt`: each is a list of objectives with its default settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from acclimate.errors import InputError, listing
from acclimate.objectives import InfoMax, Objective, Supervised


@dataclass(frozen=True)
class Method:
    objectives: Callable[[str], list[Objective]]  # from the target's name
    steps: int
    settings: Mapping[str, Any] = field(default_factory=dict)
    labelled: bool = False
    caution: str | None = None


METHODS = {
    "supervised": Method(lambda target: [Supervised(target)], steps=1100, labelled=True),
    "adabn": Method(
        lambda target: [],
        steps=0,
        settings={"calibration": 8192},
        caution="adabn does harm where the class mix differs much from the source's.",
    ),
    "infomax": Method(
        lambda target: [InfoMax(target)],
        steps=600,
        settings={"batch_size": 64},
        caution="infomax does harm where some classes are rare or absent.",
    ),
}


def choose(name: str | None, unlabelled: bool) -> tuple[str, Method]:
    name = name or ("infomax" if unlabelled else "supervised")
    if name not in METHODS:
        raise InputError(f"Unknown method '{name}'. The methods are: {listing(METHODS)}.")
    if unlabelled and METHODS[name].labelled:
        raise InputError(f"The method '{name}' needs labels, so it cannot run unlabelled.")
    return name, METHODS[name]

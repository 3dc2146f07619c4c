"""The kinds of adapter, by the name that files and the command line use."""

import inspect
from collections.abc import Mapping
from typing import Any

from acclimate.adapters.base import Adapter
from acclimate.adapters.filter import Filter
from acclimate.adapters.norm import Norm
from acclimate.adapters.residual import Residual
from acclimate.adapters.transfer import Transfer
from acclimate.support.errors import InputError, listing

KINDS: dict[str, type[Adapter]] = {kind.kind: kind for kind in (Norm, Transfer, Residual, Filter)}


def make_adapter(kind: str, options: Mapping[str, Any]) -> Adapter:
    if kind not in KINDS:
        raise InputError(f"Unknown adapter kind '{kind}'. The kinds are: {listing(KINDS)}.")
    known = inspect.signature(KINDS[kind]).parameters
    if unknown := sorted(options.keys() - known.keys()):
        raise InputError(f"A {kind} adapter has no option '{unknown[0]}'. It has {listing(known, most=20)}.")
    return KINDS[kind](**options)

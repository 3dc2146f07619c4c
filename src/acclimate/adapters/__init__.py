"""The kinds of adapter, by the name that files and the command line use."""

from acclimate.adapters.base import Adapter
from acclimate.adapters.norm import Norm
from acclimate.errors import InputError, listing

KINDS: dict[str, type[Adapter]] = {Norm.kind: Norm}


def kind_named(name: str) -> type[Adapter]:
    if name not in KINDS:
        raise InputError(f"Unknown adapter kind '{name}'. The kinds are: {listing(KINDS)}.")
    return KINDS[name]

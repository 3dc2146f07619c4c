"""A study's resolved settings: its profile, overridden by the user's file."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, PositiveInt

from acclimate.engine.settings import BackboneMode, Settings
from acclimate.support.errors import InputError, listing
from acclimate.support.files import PathLike
from acclimate.support.schema import Schema, read_toml

Profiles = Mapping[str, Mapping[str, Any]]

# Schneider et al. 2018: one constant rate for everything, dropout on, and running averages as statistics.
PAPER_SETTINGS = {
    "backbone_rate": 3e-4,
    "adapter_rate": 3e-4,
    "schedule": "constant",
    "betas": [0.9, 0.999],
    "amsgrad": True,
    "weight_decay": 0.0,
    "dropout": True,
    "calibration": 0,
}
QUICK = {
    "net": "digit-8",
    "train_images": 1000,
    "test_images": 100,
    "train": {"steps": 100, "calibration": 128},
    "adapt": {"steps": 10, "calibration": 128},
}


class Domain(Schema):
    train: str
    test: str | None = None  # None sets a fifth of `train` aside
    noise: str | None = None

    @classmethod
    def named(cls, name: str, noise: str | None = None) -> "Domain":
        return cls(train=f"{name}:train", test=f"{name}:test", noise=noise)


class Config(Schema):
    net: str = "digit-32"
    joint: bool = False
    compare: bool = True
    domains: dict[str, Domain] = Field(default_factory=dict)
    sources: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    backbones: tuple[BackboneMode, ...] = ()
    repeated: tuple[str, ...] = ()
    train_images: PositiveInt | None = None
    test_images: PositiveInt | None = None
    train: dict[str, Any] = Field(default_factory=dict)
    adapt: dict[str, Any] = Field(default_factory=dict)


def resolve(profiles: Profiles, profile: str, path: PathLike | None) -> Config:
    if profile not in profiles:
        raise InputError(f"Unknown profile '{profile}'. The profiles are: {listing(profiles)}.")
    base = Config.parse(profiles[profile], profile)
    mine = Config.parse(read_toml(path) if path else {}, str(path))
    values = base.model_dump() | mine.model_dump(exclude_unset=True)
    for table in ("train", "adapt"):
        values[table] = getattr(base, table) | getattr(mine, table)
        Settings.parse(values[table], f"{path}, [{table}]")
        if flags := sorted(values[table].keys() & {"seed", "device", "precision"}):
            raise InputError(f"{path}, [{table}]: give {flags[0]} to the whole study, as --{flags[0]}.")
    return Config.parse(values, str(path))

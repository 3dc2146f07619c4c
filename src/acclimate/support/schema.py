"""Typed, frozen records for settings and file headers."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from acclimate.support.errors import InputError, brief, listing
from acclimate.support.files import PathLike


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str) -> Self:
        """Validate `values`; `where` names them in the error."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(str(part) for part in problem["loc"])
            if problem["type"] == "extra_forbidden" and len(problem["loc"]) == 1:
                known = listing(cls.model_fields, most=40)
                raise InputError(f"{where}: unknown key '{key}'. The keys are {known}.") from None
            raise InputError(f"{where}: {key}: {problem['msg']}.") from None


def read_toml(path: PathLike) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as TOML: {brief(error)}.") from None

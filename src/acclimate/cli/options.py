"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from acclimate.errors import InputError
from acclimate.files import check_writable

if TYPE_CHECKING:
    from acclimate.model import Adaptable

RUN = "Run"

ModelFile = Annotated[str, Argument(metavar="MODEL", help="A model saved by train, or package.module:factory.")]
DataSpec = Annotated[
    str,
    Argument(metavar="DATA", help="A file, a folder, a quoted glob, or NAME:SPLIT under $ACCLIMATE_DATA."),
]
NoiseSpec = Annotated[str | None, Option("--noise", help="Add noise to DATA: gaussian:0.3 or salt-pepper:0.15.")]
Limit = Annotated[int | None, Option("--limit", min=1, help="Use a seeded random subset of this many images.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Steps = Annotated[int | None, Option("--steps", min=1, help="Training steps.", rich_help_panel=RUN)]
Seed = Annotated[int | None, Option("--seed", min=0, help="Default: 0.", rich_help_panel=RUN)]
BatchSize = Annotated[int | None, Option("--batch-size", min=1, help="Default: 64.", rich_help_panel=RUN)]
Device = Annotated[str | None, Option("--device", help="auto (default), cpu, cuda or cuda:N.", rich_help_panel=RUN)]
Precision = Annotated[str | None, Option("--precision", help="auto (default), fp32 or bf16.", rich_help_panel=RUN)]
Config = Annotated[
    Path | None,
    Option("--config", metavar="FILE.toml", help="Settings; flags override them.", rich_help_panel=RUN),
]
Resume = Annotated[bool, Option("--resume", help="Continue an interrupted run.", rich_help_panel=RUN)]


def given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def settings(config: Path | None, *tables: str, **flags: Any) -> dict[str, Any]:
    """The file's settings under the flags. The file may also hold the named `tables`."""
    from acclimate.engine.settings import Settings
    from acclimate.schema import read_toml

    values = read_toml(config) if config else {}
    Settings.parse({k: v for k, v in values.items() if k not in tables or not isinstance(v, dict)}, str(config))
    return values | given(**flags)


def open_model(name: str) -> "Adaptable":
    from acclimate import opening

    return opening.open_model(name)


def check_output(out: Path, *inputs: Path | str) -> None:
    check_writable(out)
    if any(out.resolve() == Path(path).resolve() for path in inputs):
        raise InputError(f"{out} is also an input of this command; write to another file.")


def checkpoint_for(out: Path, resume: bool) -> Path:
    path = out.with_name(f"{out.name}.checkpoint")
    if path.exists() and not resume:
        raise InputError(f"{path} holds an interrupted run. Add --resume to continue it, or delete the file.")
    return path

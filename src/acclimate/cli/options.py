"""The arguments and flags that several commands share."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

if TYPE_CHECKING:
    from acclimate.data.loading import Data
    from acclimate.model import Adaptable

RUN, OWN, DATA = "Run", "Your own network", "Data"

ModelFile = Annotated[str, Argument(metavar="MODEL", help="A file from train, or a NET that has weights.")]
DataSpec = Annotated[
    str,
    Argument(metavar="DATA", help="A file, a folder, a quoted glob, or NAME:SPLIT under $ACCLIMATE_DATA."),
]
NoiseSpec = Annotated[
    str | None, Option("--noise", help="Add gaussian:0.3 or salt-pepper:0.15 to DATA.", rich_help_panel=DATA)
]
Limit = Annotated[int | None, Option("--limit", min=1, help="Use a seeded random subset.", rich_help_panel=DATA)]
Labels = Annotated[Path | None, Option("--labels", metavar="FILE", help="A label list for DATA.", rich_help_panel=DATA)]
Masks = Annotated[
    Path | None, Option("--masks", metavar="DIR", help="DATA's masks, if not beside its images.", rich_help_panel=DATA)
]
Skip = Annotated[bool, Option("--skip-unreadable", help="Name unreadable images and go on.", rich_help_panel=DATA)]
Net = Annotated[
    str | None, Option("--net", metavar="MODULE:FACTORY", help="The code for MODEL's file.", rich_help_panel=OWN)
]
Weights = Annotated[
    Path | None, Option("--weights", metavar="FILE", help="Safetensors or a state dict for NET.", rich_help_panel=OWN)
]
Classes = Annotated[
    Path | None, Option("--classes", metavar="FILE", help="NET's classes in order, one a line.", rich_help_panel=OWN)
]
PreprocessingFile = Annotated[
    Path | None,
    Option("--preprocessing", metavar="FILE.toml", help="NET's size, channels, mean, std.", rich_help_panel=OWN),
]
TaskName = Annotated[
    str | None,
    Option(
        "--task",
        help="classification, binary, multi-label, regression, segmentation or module:Class. Default: the file's.",
        rich_help_panel=OWN,
    ),
]
InputKind = Annotated[
    str | None, Option("--inputs", help="photos, glyphs, spectrograms or signals.", rich_help_panel=OWN)
]
Features = Annotated[
    str | None, Option("--features", metavar="LAYER", help="The layer that describes an image.", rich_help_panel=OWN)
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Steps = Annotated[int | None, Option("--steps", min=1, help="Training steps.", rich_help_panel=RUN)]
Seed = Annotated[int | None, Option("--seed", min=0, help="Default: 0.", rich_help_panel=RUN)]
BatchSize = Annotated[int | None, Option("--batch-size", min=1, help="Default: 64.", rich_help_panel=RUN)]
Device = Annotated[
    str | None, Option("--device", help="auto (default), cpu, cuda, cuda:N or mps.", rich_help_panel=RUN)
]
Devices = Annotated[int, Option("--devices", min=1, max=64, help="Run this many processes.", rich_help_panel=RUN)]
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
    from acclimate.support.schema import read_toml

    values = read_toml(config) if config else {}
    Settings.parse({k: v for k, v in values.items() if k not in tables or not isinstance(v, dict)}, str(config))
    return values | given(**flags)


def open_model(context: Context, name: str, like: "Data | None" = None) -> "Adaptable":
    """The model, under the command's flags for the user's own network."""
    from acclimate.data.loading import first_shape
    from acclimate.data.preprocessing import Preprocessing
    from acclimate.data.text import read_lines
    from acclimate.model import opening
    from acclimate.support.schema import read_toml

    flags = context.params
    file, classes = flags["preprocessing"], flags["classes"]
    return opening.open_model(
        name,
        None if flags["net"] == name else flags["net"],
        flags["weights"],
        read_lines(Path(classes)) if classes else None,
        Preprocessing.parse(read_toml(file), str(file)) if file else None,
        {key: flags.get(key) for key in ("task", "inputs", "features")},
        partial(first_shape, like) if like else None,
    )


def data(context: Context) -> "Data":
    """DATA, under the command's flags for it."""
    from acclimate.data.loading import Data

    options = {key: context.params.get(key) for key in ("noise", "limit", "labels", "masks", "skip_unreadable")}
    return Data(context.params["data"], **given(**options))


def load_adapters(model: "Adaptable", paths: list[Path] | None) -> list[str]:
    """Each goes by its file's stem, or by its whole path where two have one stem."""
    stems = [path.stem for path in paths or []]
    return [model.load_adapter(path, str(path) if stems.count(path.stem) > 1 else None) for path in paths or []]

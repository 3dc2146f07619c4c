"""The arguments and flags that several commands share. A field of a group is a flag of each command that takes it."""

from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import acclimate
from acclimate.support.errors import InputError

if TYPE_CHECKING:
    from acclimate import Adaptable, Data

# An option in each of the panels of --help.
DataOption = partial(Option, rich_help_panel="Data")
NetworkOption = partial(Option, rich_help_panel="Your own network")
RunOption = partial(Option, rich_help_panel="Run")
GateOption = partial(Option, rich_help_panel="Gate")

TASKS = "classification, binary, multi-label, regression, segmentation, detection or module:Class"

ModelFile = Annotated[
    str, Argument(metavar="MODEL", help="A model file from `train` or `profile`, or the name of a pretrained network.")
]
DataSpec = Annotated[
    str,
    Argument(metavar="DATA", help="The images: a folder, a file, a quoted glob, or NAME:SPLIT under $ACCLIMATE_DATA."),
]
Adapters = Annotated[list[Path] | None, Option(metavar="ADAPTER", help="An adapter's file. Repeatable.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Steps = Annotated[int | None, RunOption(min=1, help="Training steps.")]
Devices = Annotated[int, RunOption(min=1, max=64, help="Run this many processes, one per GPU.")]
Group = Annotated[
    str | None,
    GateOption(metavar="PATTERN", help="A regular expression that finds the patient or camera in each file name."),
]
Against = Annotated[
    Path | None, GateOption(metavar="FILE", help="Measure the gain over this adapter or model, and not over the base.")
]


@dataclass
class Reading:
    """How DATA is read. Each field is a keyword of `Data`."""

    noise: Annotated[str | None, DataOption(help="Add noise to DATA, such as gaussian:0.3 or salt-pepper:0.15.")] = None
    limit: Annotated[int | None, DataOption(min=1, help="Use only this many images, chosen at random.")] = None
    skip_unreadable: Annotated[bool, DataOption("--skip-unreadable", help="Skip unreadable images, and list them.")] = (
        False
    )
    range: Annotated[
        tuple[float, float] | None,
        DataOption(metavar="LOW HIGH", help="The pixel values of black and white, in images of over 8 bits."),
    ] = None
    every: Annotated[
        float | None, DataOption(metavar="SECONDS", help="The seconds between the frames taken from a video.")
    ] = None
    masks: Annotated[
        str | None, DataOption(metavar="DIR|GLOB", help="DATA's masks, if not in a folder beside its images.")
    ] = None
    no_check: Annotated[bool, DataOption("--no-check", help="Continue even if DATA seems to be misread.")] = False

    def data(self, source: str) -> "Data":
        keywords = given(**asdict(self))
        return acclimate.Data(source, check=not keywords.pop("no_check"), **keywords)


@dataclass
class LabelledReading(Reading):
    labels: Annotated[Path | None, DataOption(metavar="FILE", help="A label list, or exported boxes, for DATA.")] = None
    mask_values: Annotated[
        str | None, DataOption(metavar="0=NAME,...", help="What each value of a mask means; void is no class.")
    ] = None
    boxes: Annotated[
        str | None,
        DataOption(metavar="upright|stored", help="Whether boxes were drawn after or before the EXIF rotation."),
    ] = None
    empty: Annotated[
        str | None,
        DataOption(metavar="none|unlabelled", help="Whether an empty label means no objects, or not labelled."),
    ] = None


@dataclass
class Network:
    """What the user says about a network of their own. Each field is a keyword of `load`."""

    weights: Annotated[Path | None, NetworkOption(metavar="FILE", help="Safetensors or a state dict for NET.")] = None
    weights_key: Annotated[
        str | None, NetworkOption(metavar="KEY", help="The key of the weights, if the checkpoint holds several copies.")
    ] = None
    classes: Annotated[
        Path | None, NetworkOption(metavar="FILE", help="A file with the network's class names in order, one per line.")
    ] = None
    prompt: Annotated[
        str | None,
        NetworkOption(metavar="TEXT", help="The text prompt for CLIP or SigLIP. Default: 'a photo of a {}'."),
    ] = None
    preprocessing: Annotated[
        Path | None,
        NetworkOption(metavar="FILE.toml", help="A file with the network's input size, channels, mean and std."),
    ] = None
    size: Annotated[int | None, NetworkOption(metavar="N", min=1, help="Change the input size, and nothing else.")] = (
        None
    )
    task: Annotated[str | None, NetworkOption(help=f"{TASKS}. Default: the file's.")] = None
    inputs: Annotated[str | None, NetworkOption(help="The kind of input: photos, glyphs, spectrograms or signals.")] = (
        None
    )
    features: Annotated[
        str | None, NetworkOption(metavar="LAYER", help="The layer whose output is an image's features.")
    ] = None
    output: Annotated[
        str | None, NetworkOption(metavar="KEY", help="Which of several outputs is the answer: a key or a position.")
    ] = None
    threshold: Annotated[
        float | None,
        NetworkOption(metavar="SCORE", help="A detector's least score for a box. Default: its publisher's."),
    ] = None

    def open(self, name: str, like: "Data | None" = None) -> "Adaptable":
        """Open the named model. One that states no input size takes that of the first image of `like`."""
        from acclimate.data.class_tables import read_classes
        from acclimate.data.loading import first_shape
        from acclimate.model.description import Given
        from acclimate.model.opening import open_model
        from acclimate.support.schema import read_toml

        options = asdict(self)
        factory = options.pop("net", None)  # of a `ModelNetwork`
        if self.classes:
            options["classes"] = read_classes(self.classes)
        if self.preprocessing:
            options["preprocessing"] = read_toml(self.preprocessing)
            # So that a misspelt key is named with its file, and before any download. The size may be the net's.
            fields = {"size": 1, "order": "resize", **options["preprocessing"]}
            acclimate.Preprocessing.parse(fields, str(self.preprocessing))
        shape = partial(first_shape, like) if like else None
        return open_model(name, None if factory == name else factory, Given(**options), shape)


@dataclass
class ModelNetwork(Network):
    """For the commands that take a MODEL. `train` has a --net of its own."""

    net: Annotated[
        str | None,
        NetworkOption(metavar="MODULE:FACTORY", help="The factory that builds MODEL's network, if it is your own."),
    ] = None


@dataclass
class Inputs:
    """MODEL and DATA, with the flags that say how to read them."""

    model: ModelFile
    data: DataSpec
    reading: Reading
    network: ModelNetwork

    def open(self) -> tuple["Adaptable", "Data"]:
        images = self.reading.data(self.data)
        return self.network.open(self.model, images), images


@dataclass
class LabelledInputs(Inputs):
    reading: LabelledReading


@dataclass
class Gate:
    """What must be shown of an adapter. Each field is a keyword of `compare` and of `adapt`."""

    require: Annotated[
        str | None,
        GateOption(metavar="helped|no-harm", help="Exit with status 3 unless the labels show a gain, or no harm."),
    ] = None
    margin: Annotated[float | None, GateOption(min=0, help="The loss that no-harm allows; 0.01 is one point.")] = None
    min: Annotated[
        list[str] | None,
        GateOption(
            metavar="METRIC=VALUE", help="A floor, such as mean_iou=0.7. Below it, exit with status 3. Repeatable."
        ),
    ] = None
    max_class_loss: Annotated[
        float | None, GateOption(metavar="X", help="Exit with status 3 if any class may lose more than this.")
    ] = None
    accept_loss: Annotated[
        list[str] | None,
        GateOption(metavar="NAME", help="Pass the gate even if this class or metric got worse. Repeatable."),
    ] = None
    against: Against = None
    group: Group = None
    random: Annotated[
        bool, GateOption("--random", help="State that you chose the labelled images at random yourself.")
    ] = False

    def keywords(self) -> dict[str, Any]:
        keywords = given(**asdict(self))
        floors: dict[str, float] = {}
        for pair in keywords.pop("min", ()):
            name, _, value = (part.strip() for part in pair.partition("="))
            if name in floors:
                raise InputError(f"--min names {name} twice.")
            try:
                floors[name] = float(value)
            except ValueError:
                raise InputError(f"Cannot read --min {pair}. Write it such as accuracy=0.9.") from None
        return keywords | given(minimum=floors or None)


@dataclass
class Hardware:
    device: Annotated[str | None, RunOption(help="auto (default), cpu, cuda, cuda:N or mps.")] = None
    precision: Annotated[str | None, RunOption(help="auto (default), fp32 or bf16.")] = None

    def keywords(self) -> dict[str, Any]:
        """The flags that were given. The library has the defaults of the rest."""
        return given(**asdict(self))


@dataclass
class Run(Hardware):
    seed: Annotated[int | None, RunOption(min=0, help="The random seed. Default: 0.")] = None


@dataclass
class BatchedRun(Run):
    batch_size: Annotated[int | None, RunOption(min=1, help="Images per batch. Default: 64.")] = None


@dataclass
class TrainingRun(BatchedRun):
    steps: Steps = None
    devices: Devices = 1
    config: Annotated[
        Path | None, RunOption(metavar="FILE.toml", help="A file of training settings. Flags override them.")
    ] = None
    resume: Annotated[bool, RunOption("--resume", help="Continue an interrupted run.")] = False

    def settings(self, *tables: str) -> dict[str, Any]:
        """Return the config file's settings, overridden by the flags. The file may also hold the named `tables`."""
        from acclimate.engine.settings import Settings
        from acclimate.support.schema import read_toml

        values = read_toml(self.config) if self.config else {}
        plain = {name: value for name, value in values.items() if not (name in tables and isinstance(value, dict))}
        Settings.parse(plain, str(self.config))
        flags = {name: value for name, value in self.keywords().items() if name in Settings.model_fields}
        return values | flags


def given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def flags(values: object, group: type) -> list[str]:
    """Return the command-line arguments that reproduce `values`, for the fields of `group`."""
    words = []
    for field in fields(group):
        value = getattr(values, field.name)
        for own in value if isinstance(value, list) else [value]:
            if own is not None and own is not False:
                arguments = () if own is True else own if isinstance(own, tuple) else (own,)
                words += [f"--{field.name.replace('_', '-')}", *map(str, arguments)]
    return words


def load_adapters(model: "Adaptable", paths: list[Path] | None) -> list[str]:
    """Load the adapters and return their names: each file's stem, or its whole path if two share a stem."""
    stems = [path.stem for path in paths or []]
    return [model.load_adapter(path, str(path) if stems.count(path.stem) > 1 else None) for path in paths or []]

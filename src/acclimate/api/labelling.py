"""`label`: choose the images that are worth labelling."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from acclimate.data.text import write_table
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision
from acclimate.evaluation.sampling import draw
from acclimate.model import Adaptable
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike, check_writable

MAX_COUNT = 2000


def label(
    model: Adaptable,
    data: Any,
    out: PathLike,
    domains: Sequence[str] | str | None = None,
    *,
    count: int = 100,
    labels: PathLike | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
) -> dict[str, Any]:
    """Write up to `count` images to label, as a .csv to fill in or an .html page to click through.

    They are a random sample of the images on which any of the `domains`, by default all added ones, disagrees with
    the source. Without domains they are a varied set to train on. With a higher count and the same seed, a sample
    starts with the same images. Returns the "file", the kind of "sample", and the numbers of images "chosen", of
    "disagreements" and of all "images".
    """
    out = check_writable(out)
    runtime = Runtime.choose(device, precision)
    if out.suffix.lower() not in (".csv", ".html"):
        raise InputError(f"Cannot tell the format of {out}. End its name with .csv or .html.")
    if not 1 <= count <= MAX_COUNT:
        raise InputError(f"The count must lie between 1 and {MAX_COUNT:,}, not {count}.")
    if model.task.codec.form is None:
        raise InputError(f"The labels of {model.task.name} cannot be typed in. {model.task.gain_scale.remedy}")
    if out.suffix.lower() == ".html" and model.preprocessing is None:
        raise InputError("This model's inputs are not images, so no page can show them. Write a .csv.")
    _check_unfilled(out)
    names = model.adapted(domains)
    images = load_inputs(model, data, labelled=False, seed=seed, split="test")
    chosen, sample, disagreements = draw(model, names, images, count, runtime, seed)
    if out.suffix.lower() == ".html":
        from acclimate.reports.labelling import write_labelling_page

        write_labelling_page(out, model.task.codec.form, model.classes, chosen, str(sample), seed)
    else:
        write_table(out, ["item", "label", "sample"], ([item, "", str(sample)] for item in chosen.items))
    counts = {"chosen": len(chosen), "disagreements": disagreements, "images": len(images)}
    return {"file": str(out), "sample": sample.kind, **counts}


def _check_unfilled(out: Path) -> None:
    """Labels are somebody's work, and running the command again must not wipe them."""
    if out.suffix.lower() == ".csv" and out.is_file():
        from acclimate.data.text import read_text, rows_of, separator_of

        text = read_text(out)
        rows = [cells for _, cells in rows_of(text, separator_of(text), out) if any(cells)]
        if rows and not (rows[0][:2] == ["item", "label"] and not any(cells[1:2] != [""] for cells in rows[1:])):
            raise InputError(f"{out} already holds labels or other data. Write to another file.")

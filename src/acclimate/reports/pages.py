"""The page of `compare`, and what all pages share."""

import base64
import io
import re
from dataclasses import asdict
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from PIL import Image
from torch import Tensor

from acclimate.data.preprocessing import displayable
from acclimate.evaluation import words
from acclimate.evaluation.adaptation import Adaptation
from acclimate.evaluation.comparison import Comparison
from acclimate.evaluation.details import Galleries
from acclimate.reports import advice
from acclimate.reports.readings import reading_in_words
from acclimate.support.files import PathLike, write_text

JOINTS = re.compile(r"(?<=[_/;])|(?<=[a-z])(?=[A-Z])")  # between the words of a name


def write_comparison(path: PathLike, result: Comparison, galleries: Galleries, made: Adaptation | None) -> None:
    """Write the comparison page for a release's approver. Its details are of the recommended adapter."""
    notes = {adapter.domain: advice.notes_on(asdict(adapter)) for adapter in result.adapters}
    own = [note for note in notes.pop(result.recommended) if note not in result.recommendation]
    own += made.warnings if made else []
    values = {"best": result.best, "tone": advice.tone(result), "notes": own, "others": notes}
    write_page(path, "comparison.html", r=result, galleries=galleries, made=made, **values)


def templates_in(package: str) -> Environment:
    """Return a package's templates. They escape every value, so that users' text stays text."""
    return Environment(loader=PackageLoader(package, ""), autoescape=True, undefined=StrictUndefined)


def write_page(path: PathLike, template: str, **values: Any) -> None:
    templates = templates_in("acclimate.reports")
    templates.filters["percent"] = lambda share: f"{100 * share:.1f} %"
    templates.filters["breakable"] = breakable
    templates.filters["words"] = lambda text: JOINTS.sub(" ", text).split()
    templates.filters["reading"] = lambda reading: reading_in_words(reading.model_dump())
    templates.filters["with_code"] = with_code
    templates.filters["teacher"] = lambda trial: words.teacher_in_words(asdict(trial))
    templates.filters["url"] = thumbnail_url
    templates.globals |= {"title": words.title, "figure": words.figure, "change": words.change, "metric": words.metric}
    write_text(path, templates.get_template(template).render(**values))


def breakable(name: str) -> Markup:
    """Return the name as HTML that may wrap between its words."""
    return Markup("<wbr>").join(JOINTS.split(name))


def with_code(sentence: str) -> Markup:
    """Return the sentence as HTML, with text between backticks set as code."""
    parts = re.split(r"`([^`]+)`", sentence)
    return Markup().join(Markup("<code>%s</code>") % part if row % 2 else part for row, part in enumerate(parts))


def thumbnail_url(image: Tensor, side: int) -> str:
    """Return a data URL of the image, at most `side` pixels wide."""
    picture = to_pil(image)
    picture.thumbnail((side, side))
    return data_url(picture, "png" if max(picture.size) <= 96 else "jpeg", quality=90)


def to_pil(pixels: Tensor) -> Image.Image:
    if pixels.dtype != torch.uint8:
        pixels = (255 * displayable(pixels)).round().byte()
    return Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())


def data_url(picture: Image.Image, kind: str, quality: int = 85) -> str:
    picture.save(buffer := io.BytesIO(), kind, quality=quality, compress_level=1)  # photos hardly shrink further
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"

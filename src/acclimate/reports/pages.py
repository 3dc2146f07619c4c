"""What the pages share: their templates, and images inside them."""

import base64
import io
from typing import Any, NamedTuple

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image
from torch import Tensor

from acclimate.data.images import CPU, Images
from acclimate.model import Adaptable
from acclimate.reports import words
from acclimate.support.files import PathLike, write_text

SHOWN = 14  # images in a gallery: two printed rows


class Tile(NamedTuple):
    item: str
    picture: str
    before: str
    after: str
    truth: str | None


def write_page(path: PathLike, template: str, **values: Any) -> None:
    templates = Environment(loader=PackageLoader("acclimate.reports", ""), autoescape=True, undefined=StrictUndefined)
    templates.filters["percent"] = lambda share: f"{100 * share:.1f} %"
    templates.globals |= {"title": words.title, "figure": words.figure, "change": words.change}
    write_text(path, templates.get_template(template).render(**values))


def pictures(images: Images, seed: int, side: int) -> list[str]:
    """Each image as a data URL, at most `side` pixels wide."""
    return [as_url(image, side) for batch in images.batches(64, CPU, seed) for image in batch]


def displayable(image: Tensor) -> Tensor:
    if image.min() < -0.5 or image.max() > 1.5:  # normalised by the user's loader
        image = (image - image.min()) / (image.max() - image.min()).clamp(min=1e-12)
    return image.clamp(0, 1).expand(3, -1, -1)


def as_url(image: Tensor, side: int) -> str:
    picture = Image.fromarray((displayable(image).permute(1, 2, 0) * 255).round().byte().numpy())
    picture.thumbnail((side, side))
    kind = "png" if max(picture.size) <= 96 else "jpeg"
    picture.save(buffer := io.BytesIO(), kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def galleries(model: Adaptable, images: Images, before: Tensor, after: Tensor, seed: int) -> dict[str, list[Tile]]:
    """From both sides' outputs: the images that were "Fixed" and "Broken", or without labels those "Changed"."""
    task, known = model.task, images.known
    if model.preprocessing is None:
        return {}
    if known.any():
        gains = torch.zeros(len(images))
        gains[known] = task.errors(before[known], images.labels[known]) - task.errors(
            after[known], images.labels[known]
        )
        orders = {"Fixed": gains, "Broken": -gains}
    else:
        orders = {"Changed": 1 - task.agreement(task.predict(before), task.predict(after))}

    def tiles(sizes: Tensor) -> list[Tile]:
        rows = sizes.argsort(descending=True, stable=True)[: min(SHOWN, int((sizes > 0).sum()))]
        if not len(rows):
            return []
        old, new = (task.answers(task.predict(side[rows]), model.classes) for side in (before, after))
        truths = task.truths(images.labels[rows], model.classes) if known.any() else [None] * len(rows)
        return list(map(Tile, images[rows].items, pictures(images[rows], seed, 128), old, new, truths))

    return {name: tiles(sizes) for name, sizes in orders.items()}

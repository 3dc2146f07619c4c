"""The page that `adapt` writes about one run."""

import base64
import io

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image
from torch import Tensor

from acclimate.api.adaptation import Adaptation
from acclimate.api.evidence import Observation
from acclimate.core.sites import all_tensors
from acclimate.data.images import CPU, Images
from acclimate.files import PathLike, write_text
from acclimate.model import Adaptable

CLASSES, LAYERS, IMAGES = 40, 8, 32


def write_page(
    path: PathLike,
    model: Adaptable,
    result: Adaptation,
    checked: Images,
    before: Observation,
    after: Observation,
    seed: int,
) -> None:
    old, new = before.mix, after.mix
    shown = sorted((old + new).argsort(descending=True, stable=True)[:CLASSES].tolist())
    changed = (before.predicted != after.predicted).nonzero()[:IMAGES, 0].tolist() if model.preprocessing else []
    pixels = torch.cat(list(checked.batches(64, CPU, seed))) if changed else torch.empty(0)
    items, names = checked.items, model.classes
    templates = Environment(loader=PackageLoader("acclimate.api", ""), autoescape=True, undefined=StrictUndefined)
    templates.filters["percent"] = lambda share: f"{100 * share:.1f} %"
    templates.filters["points"] = lambda share: f"{100 * share:+.1f}"
    page = templates.get_template("page.html").render(
        r=result,
        mix=[(names[k], float(old[k]), float(new[k])) for k in shown],
        widest=float(max(old.max(), new.max())),
        layers=_shifts(model, result.domain)[:LAYERS],
        changed=[(items[i], names[before.predicted[i]], names[after.predicted[i]], _png(pixels[i])) for i in changed],
    )
    write_text(path, page)


def _shifts(model: Adaptable, domain: str) -> list[tuple[str, float]]:
    """For each layer, ‖new − old‖ / ‖old‖ over its tensors, largest first. Variances count as deviations."""
    shared, layers = all_tensors(model.net), dict[str, list[Tensor]]()
    for key, new in all_tensors(model.fold(domain)).items():
        if key in shared and new.is_floating_point():
            pair = torch.stack([shared[key].detach().flatten(), new.detach().flatten()])
            layers.setdefault(key.rpartition(".")[0], []).append(pair.sqrt() if key.endswith("_var") else pair)
    joined = {path: torch.cat(pairs, dim=1) for path, pairs in layers.items()}
    shifts = [(path, float((new - old).norm() / old.norm().clamp(min=1e-12))) for path, (old, new) in joined.items()]
    return sorted((shift for shift in shifts if shift[1] > 0), key=lambda shift: -shift[1])


def _png(image: Tensor) -> str:
    picture = Image.fromarray((image.clamp(0, 1).expand(3, -1, -1).permute(1, 2, 0) * 255).round().byte().numpy())
    picture.thumbnail((96, 96))
    picture.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()

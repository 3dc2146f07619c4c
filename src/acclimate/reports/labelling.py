"""The page on which images are labelled. It works offline, and shows nothing that a model said."""

import hashlib

from acclimate.data.images import Images
from acclimate.data.text import as_text
from acclimate.model import Adaptable
from acclimate.reports.pages import pictures, write_page
from acclimate.support.files import PathLike


def write_labelling_page(path: PathLike, model: Adaptable, images: Images, sample: str, seed: int) -> None:
    task = model.task
    job = {
        "mode": "one" if task.categorical else "many" if task.takes_logits else "numbers",
        "classes": [{"name": name, "cell": as_text(name)} for name in model.classes],
        "items": list(map(as_text, images.items)),
        "pictures": pictures(images, seed, 448),
        "sample": sample,
    }
    # The same draw with a higher count starts with the same image, and so finds the labels given so far.
    key = hashlib.sha256(repr((sample, model.classes, job["pictures"][:1])).encode()).hexdigest()[:16]
    write_page(path, "labelling.html", job=job | {"key": f"acclimate-{key}"})

"""The page on which images are labelled. It works offline, and shows nothing that a model said."""

import hashlib
from collections.abc import Sequence

from acclimate.data.images import Images
from acclimate.data.text import as_text
from acclimate.reports.pages import as_url, write_page
from acclimate.support.files import PathLike


def write_labelling_page(
    path: PathLike, form: str, classes: Sequence[str], images: Images, sample: str, seed: int
) -> None:
    job = {
        "mode": form,
        "classes": [{"name": name, "cell": as_text(name)} for name in classes],
        "items": list(map(as_text, images.items)),
        "pictures": [as_url(image, 448) for batch in images.batches(64, seed=seed) for image in batch],
        "sample": sample,
    }
    # The same draw with a higher count starts with the same image, and so finds the labels given so far.
    key = hashlib.sha256(repr((sample, tuple(classes), job["pictures"][:1])).encode()).hexdigest()[:16]
    write_page(path, "labelling.html", job=job | {"key": f"acclimate-{key}"})

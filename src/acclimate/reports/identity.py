"""What a report is about, so that it can be matched to its files later."""

import datetime

from acclimate.data.images import Images
from acclimate.model import Adaptable, formats


def identity_of(model: Adaptable, images: Images) -> dict[str, str]:
    """The data's digest covers a sample of 64 images, as the data may be huge."""
    net = model.origin.net or model.origin.factory or type(model.net).__name__
    pixels = formats.digest({"pixels": images.stored(slice(None, None, 1 + len(images) // 64))})
    labels = f"{int(images.known.sum()):,} labelled" + (f" in {images.label_file}" if images.label_file else "")
    return {
        "date": datetime.date.today().isoformat(),
        "base": f"{net}, {model.task.name}, fingerprint {formats.fingerprint(model.net)[:12]}",
        "data": f"{images.name}: {len(images):,} images, {labels}, digest {pixels[:12]}",
    }

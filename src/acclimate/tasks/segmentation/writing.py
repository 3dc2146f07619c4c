"""Predicted masks as PNG files: the values are class indices, and a palette makes them visible."""

import base64
import hashlib
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from acclimate.data.raw import MARK
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike, atomic, check_writable
from acclimate.support.outputs import Output
from acclimate.tasks.answers import Answer, Predictions, with_ending
from acclimate.tasks.drawing import PALETTE

if TYPE_CHECKING:
    from PIL import Image

DIGEST = "Predicted pixels"  # an editor keeps a PNG's text, so only this tells a corrected mask from a predicted one
STRIP_ROWS = 256  # the colours of a whole mask would take ten times its memory


def as_png(classes: np.ndarray) -> bytes:
    from PIL import Image
    from PIL.PngImagePlugin import PngInfo

    picture = Image.fromarray(classes)
    about = PngInfo()
    picture.putpalette(PALETTE.tobytes())
    about.add_text(*MARK)
    about.add_text(DIGEST, _digest(picture))
    picture.save(buffer := io.BytesIO(), "png", pnginfo=about)
    return buffer.getvalue()


def is_predicted(picture: "Image.Image") -> bool:
    """Whether `as_png` wrote the mask and no pixel has changed since. Without a digest, the mark alone decides."""
    if DIGEST in picture.info:
        return bool(picture.info[DIGEST] == _digest(picture))
    return bool(picture.info.get(MARK[0]) == MARK[1])


def _digest(picture: "Image.Image") -> str:
    """Return a hash of the RGB pixels, which stay the same when an editor renumbers the palette."""
    sha = hashlib.sha256()
    for top in range(0, picture.height, STRIP_ROWS):
        strip = picture.crop((0, top, picture.width, min(picture.height, top + STRIP_ROWS)))
        sha.update(strip.convert("RGB").tobytes())
    return sha.hexdigest()


class MaskAnswer(Answer):
    """An answer whose `prediction` is H×W class indices."""

    def fields(self, threshold: float | None = None) -> dict[str, Any]:
        return super().fields() | {"mask": base64.b64encode(as_png(self.prediction.numpy())).decode()}


class MaskPredictions(Predictions):
    def append(self, domain: str, answer: Answer) -> None:
        super().append(domain, answer)
        self.masks.append(as_png(answer.prediction.numpy()))

    def save(self, path: PathLike) -> None:
        self.check_destination(Path(path))
        owners: dict[str, str] = {}
        for item in self.items:
            if (other := owners.setdefault(with_ending(item, ".png"), item)) != item:
                raise InputError(f"{other} and {item} have one stem, so their masks would share a file. Rename one.")
        for name, mask in zip(owners, self.masks, strict=True):
            with atomic(Path(path, name)) as partial:
                partial.write_bytes(mask)

    @staticmethod
    def check_destination(path: Path) -> None:
        """Refuse a file, or a folder with images other than unedited predictions, which a mask could overwrite."""
        from acclimate.data.walking import find_images

        if path.suffix.lower() in (".csv", ".png") or (path.exists() and not path.is_dir()):
            raise InputError(f"A segmenter writes a PNG for each image, so {path} must be a folder.")
        for file in find_images([path], skip_unreadable=True) if path.is_dir() else ():
            Output("is not a predicted mask, or has been corrected since", _holds_prediction).check(file)
        check_writable(path / "mask.png")


def _holds_prediction(file: Path) -> bool:
    from acclimate.data.readers.decode import open_image

    with open_image(file) as image:
        return is_predicted(image)

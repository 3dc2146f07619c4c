"""What a person is given to label: whole photos for a labelling tool, or only the boxes that two detectors dispute."""

import io
import re
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from xml.sax.saxutils import quoteattr

import torch
from torch import Tensor

from acclimate.backbones.detectors.boxes import CLASS, CORNERS, iou
from acclimate.data.images import Images
from acclimate.support.files import atomic
from acclimate.tasks.detection import drawing
from acclimate.tasks.detection.labels import turn_in
from acclimate.tasks.detection.matching import paired, unpaired
from acclimate.tasks.detection.photos import Photos
from acclimate.tasks.detection.writing import BACKGROUNDS, coco_text, image_entry
from acclimate.tasks.palette import colour_of
from acclimate.tasks.questions import Labelling, Question

NAME = re.compile(r"((?:-?\d+\.\d+ ){4})(.*)", re.DOTALL)
UNCHANGED = 0.9  # the IoU from which a box is the one that was asked about, although another device has computed it
AS_IT_IS = (".jpg", ".jpeg", ".png")


@dataclass(frozen=True)
class DisputedBox(Question):
    box: Tensor
    label: str
    settled: Tensor  # the boxes on which both sides agree
    side: int

    @property
    def name(self) -> str:
        return f"{' '.join(f'{value:.5f}' for value in self.box[CORNERS].tolist())} {self.label}"

    @property
    def text(self) -> str:
        return f"Does the yellow box fit one '{self.label}' that no white box has already?"

    def is_named(self, name: str) -> bool:
        parts = NAME.fullmatch(name)
        if parts is None or parts[2] != self.label:
            return False
        corners = torch.tensor([float(value) for value in parts[1].split()])
        return name == self.name or bool(iou(corners, self.box) >= UNCHANGED)

    def picture(self, photo: Tensor) -> Tensor:
        return drawing.close_up(drawing.as_picture(photo), self.box, self.settled)


class BoxLabelling(Labelling):
    def __init__(self, shown: Callable[[Any], Tensor]) -> None:
        self._shown = shown

    def questions(self, first: Any, second: Any, classes: Sequence[str]) -> list[Question]:
        """From left to right, so that their order does not tell whose they are.

        Of two boxes of one side on one object, the second is false whatever the answer to the first. So it is shown
        with the first among the settled ones.
        """
        sides = self._shown(first), self._shown(second)
        agreed = sides[0][paired(*sides)[0]]
        questions = []
        for side, boxes in zip((-1, 1), unpaired(*sides), strict=True):
            for row, box in enumerate(boxes):
                settled = torch.cat([agreed, boxes[:row][iou(boxes[:row], box) >= 0.5]])
                questions.append(DisputedBox(box.clone(), classes[int(box[CLASS])], settled, side))
        questions.sort(key=lambda question: float(question.box[0]))
        return [*questions]

    def write_archive(self, path: Path, images: Images, classes: Sequence[str]) -> None:
        """COCO as CVAT imports it, with Label Studio's list of classes. A detector's boxes would sway the labeller."""
        entries = []
        with atomic(path) as partial, zipfile.ZipFile(partial, "w") as archive:
            for position, item in enumerate(images.items):
                photo = images.original(position)
                name, content = _as_file(images, position, item, photo)
                archive.writestr(f"images/default/{name}", content)
                entries.append(image_entry(position, name, photo.shape[1:]))
            archive.writestr(
                "annotations/instances_default.json", "".join(coco_text({"to label": True}, classes, entries, ()))
            )
            archive.writestr("label-studio.xml", _label_studio_config(classes))


def _as_file(images: Images, position: int, item: str, photo: Tensor) -> tuple[str, bytes]:
    """The photo's own file, unless a tool could show that otherwise than the detector sees it."""
    if isinstance(images, Photos) and images.files and photo.dtype == torch.uint8:
        file = images.files[int(images.rows[position])]
        if file.suffix.lower() in AS_IT_IS and turn_in(file) is None:
            return item, file.read_bytes()
    drawing.as_picture(photo).save(buffer := io.BytesIO(), "png")
    return str(PurePosixPath(item).with_suffix(".png")), buffer.getvalue()


def _label_studio_config(classes: Sequence[str]) -> str:
    labels = [
        f'    <Label value={quoteattr(name)} background="{colour_of(position)}"/>'
        for position, name in enumerate(classes)
        if not name.startswith(BACKGROUNDS)
    ]
    start = ["<View>", '  <Image name="image" value="$image"/>', '  <RectangleLabels name="label" toName="image">']
    return "\n".join([*start, *labels, "  </RectangleLabels>", "</View>", ""])

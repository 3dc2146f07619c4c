"""What a person is given to label: whole photos for a labelling tool, or only the boxes that two detectors dispute."""

import io
import zipfile
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any
from xml.sax.saxutils import quoteattr

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from acclimate.backbones.detectors.boxes import CLASS, CORNERS, iou
from acclimate.data.images import Images
from acclimate.data.originals import Header
from acclimate.support.files import atomic
from acclimate.tasks.answers import with_ending
from acclimate.tasks.detection.matching import SAME, paired, unpaired
from acclimate.tasks.detection.photos import Photos
from acclimate.tasks.detection.writing import BACKGROUNDS, categories_of, coco_text, image_entry
from acclimate.tasks.drawing import as_bytes, colour_of
from acclimate.tasks.parts import Labelling
from acclimate.tasks.questions import Disputes, Question

AGREED = 0.8  # the IoU from which two boxes are one. Of a looser pair, one may fit its object and the other not.
AS_IT_IS = (".jpg", ".jpeg", ".png")


class BoxLabelling(Labelling):
    def disputes(self, first: Any, second: Any, classes: Sequence[str]) -> Disputes:
        """Return a question for each box that only one result has, from left to right, to hide which result it is.

        If one result has two boxes on one object, the second is false whatever the answer to the first. So the first
        is listed in the second's `settled`.
        """
        sides = self.task.shown(first), self.task.shown(second)
        agreed = sides[0][paired(*sides, least=AGREED)[0]]
        questions = []
        for side, boxes in zip((-1, 1), unpaired(*sides, least=AGREED), strict=True):
            others = torch.cat([agreed, boxes])
            repeats = (iou(boxes[:, None], boxes) >= SAME).tril(-1)
            settles = F.pad(repeats, (len(agreed), 0), value=True) & (boxes[:, None, CLASS] == others[:, CLASS])
            corners = others[:, CORNERS].tolist()
            for box, row in zip(boxes.tolist(), settles.tolist(), strict=True):
                number = int(box[CLASS])
                questions.append(Question(box[CORNERS], number, classes[number], side, list(compress(corners, row))))
        return Disputes(sorted(questions), agreed[:, CLASS].long())

    def write_archive(self, path: Path, images: Images, classes: Sequence[str]) -> None:
        """Write a COCO .zip for CVAT, with a Label Studio config. It has no boxes, which would bias the labeller."""
        items = images.items
        entries = {}
        with atomic(path) as partial, zipfile.ZipFile(partial, "w") as archive:
            for position, photo in images.photos():
                name, content = _as_file(images, position, items[position], photo)
                archive.writestr(f"images/default/{name}", content)
                entries[position] = image_entry(position + 1, name, photo.shape[1:])
            in_order = [entries[position] for position in range(len(items))]
            archive.writestr(
                "annotations/instances_default.json",
                "".join(coco_text({"to label": True}, categories_of(classes, {}), in_order, ())),
            )
            archive.writestr("label-studio.xml", _label_studio_config(classes))


def _as_file(images: Images, position: int, item: str, photo: Tensor) -> tuple[str, bytes]:
    """Return a name and bytes: the original file, or a PNG if a tool might show it unlike the detector's input."""
    if isinstance(images, Photos) and images.files and photo.dtype == torch.uint8:
        file = images.files[int(images.rows[position])]
        if file.suffix.lower() in AS_IT_IS and Header.of(file).turn is None:
            return item, file.read_bytes()
    Image.fromarray(as_bytes(photo).permute(1, 2, 0).contiguous().numpy()).save(buffer := io.BytesIO(), "png")
    return with_ending(item, ".png"), buffer.getvalue()


def _label_studio_config(classes: Sequence[str]) -> str:
    labels = [
        f'    <Label value={quoteattr(name)} background="{colour_of(position)}"/>'
        for position, name in enumerate(classes)
        if not name.startswith(BACKGROUNDS)
    ]
    start = ["<View>", '  <Image name="image" value="$image"/>', '  <RectangleLabels name="label" toName="image">']
    return "\n".join([*start, *labels, "  </RectangleLabels>", "</View>", ""])

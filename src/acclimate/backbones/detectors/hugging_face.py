"""Hugging Face's DETR, RT-DETR, YOLOS and similar detectors, which predict a class and a box for each query."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.backbones.detectors.boxes import from_centres, rows_of, targets_of, to_centres
from acclimate.backbones.detectors.family import Border, Family, Side, least, rounded, sides_of
from acclimate.backbones.transforms import TOLERANCE, UnsupportedTransformError
from acclimate.data.labels import distinct, numerals
from acclimate.data.preprocessing import Preprocessing, normalise, to_unit
from acclimate.support.errors import InputError, brief, require

PATCH = 16  # YOLOS cuts each side down to whole patches
FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


def processor_of(repository: str) -> Any:
    if Path(repository).is_dir() and not any(Path(repository).glob("*processor_config.json")):
        raise InputError(
            f"{repository} has no preprocessor_config.json. Save the image processor there too, or give its size, mean "
            "and std with --preprocessing."
        )
    return require("transformers", "hf").AutoImageProcessor.from_pretrained(repository, trust_remote_code=False)


class HuggingFace(Family):
    publisher = "Hugging Face"
    clips = False
    multiple: int = 1

    @staticmethod
    def recognises(net: nn.Module) -> bool:
        return any(kind.__name__.endswith("ForObjectDetection") for kind in type(net).__mro__)

    def __init__(self, net: Any) -> None:
        config = net.config
        self.width = config.num_labels
        names = [str(config.id2label[row]) for row in range(self.width)]
        if names != [f"LABEL_{number}" for number in numerals(self.width)]:
            self.classes = distinct(names)
        self._repository = config.name_or_path
        if config.model_type == "yolos":
            self.multiple = PATCH

    def preprocessing(self) -> dict[str, Any]:
        """Return the fields of the repository's image processor, checked against its outputs on two test images."""
        if not self._repository:
            return {}
        try:
            processor = processor_of(self._repository)
        except (OSError, ValueError) as error:
            remedy = "Give its size, mean and std with --preprocessing."
            raise InputError(f"{self._repository} has no image processor: {brief(error)} {remedy}") from error
        size = {name: side for name, side in dict(processor.size).items() if side}
        fields: dict[str, Any] = {"interpolation": FILTERS.get(int(processor.resample), "bilinear")}
        if "height" in size:
            fields["size"] = size["height"], size["width"]
        elif "max_height" in size:
            fields |= {"size": (size["max_height"], size["max_width"]), "keep_aspect": True, "order": "resize"}
        else:
            shorter = size.get("shortest_edge") or min(size.values())
            fields |= {"size": shorter, "keep_aspect": True, "longest": max(size.values()) / shorter}
        if processor.do_normalize:
            fields |= {"mean": np.ravel(processor.image_mean).tolist(), "std": np.ravel(processor.image_std).tolist()}
        wanted = Preprocessing(**fields)
        grain = torch.rand(1, 3, 12, 12, generator=torch.Generator().manual_seed(0))
        for shape in ((90, 120), (200, 70)):
            photo = (255 * nn.functional.interpolate(grain, shape)).byte()
            theirs = processor(photo[0], return_tensors="pt")["pixel_values"]
            ours = normalise(to_unit(self.resized(photo, self.size_for(*shape, wanted), wanted)), wanted)
            if ours.shape != theirs.shape or 255 * (ours - theirs).abs().mean() * min(wanted.std) > TOLERANCE:
                raise UnsupportedTransformError(
                    f"{self._repository} pads or otherwise prepares its images in a way that acclimate cannot repeat. "
                    "Say how with --preprocessing.",
                    fields,
                )
        return fields

    def size_for(self, height: int, width: int, wanted: Preprocessing) -> tuple[int, int]:
        if not wanted.keep_aspect:
            return wanted.size
        steps = require("transformers.image_transforms", "hf")
        if wanted.order == "resize":  # it is fitted into the size, and rounded down
            scale = min(wanted.size[0] / height, wanted.size[1] / width)
            high, wide = int(height * scale), int(width * scale)
        else:
            high, wide = steps.get_size_with_aspect_ratio((height, width), *sides_of(wanted))
        patch = self.multiple
        return max(patch, high - high % patch), max(patch, wide - wide % patch)

    def graph_size_for(self, height: Side, width: Side, wanted: Preprocessing) -> list[Side]:
        if wanted.order == "resize":
            return super().graph_size_for(height, width, wanted)
        shorter, longest = sides_of(wanted)
        short = least(height, width)
        sides = (
            least(side * shorter // short, rounded(side * longest, height + width - short)) for side in (height, width)
        )
        return [side // PATCH * PATCH if self.multiple == PATCH else side for side in sides]

    def border(self, height: int, width: int, wanted: Preprocessing) -> Border:
        return Border()

    def detect(self, view: nn.Module, inputs: Tensor) -> Tensor:
        """Decode the queries' boxes: by softmax if there is an extra "no object" logit, else by per-class sigmoids."""
        outputs = view(inputs)
        logits = outputs.logits.detach().float()
        queries = logits.shape[1]
        if logits.shape[2] > self.width:
            best, classes = logits.softmax(2)[..., :-1].max(2)
            scores, chosen = best.topk(queries)
            classes = classes.gather(1, chosen)
        else:
            scores, pairs = logits.sigmoid().flatten(1).topk(queries)
            chosen = pairs // self.width
            classes = pairs % self.width
        corners = from_centres(outputs.pred_boxes.detach()).gather(1, chosen[..., None].expand(-1, -1, 4))
        return rows_of(corners, scores, classes)

    def loss(self, view: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        targets = targets_of(labels, 1, 1)
        theirs = [{"class_labels": own["labels"], "boxes": to_centres(own["boxes"])} for own in targets]
        return view(inputs, labels=theirs).loss

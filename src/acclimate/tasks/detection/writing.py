"""Predicted boxes as COCO's JSON or as YOLO's text files. Neither ever replaces somebody's labels."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from acclimate.backbones.detectors.boxes import CLASS, CORNERS, SCORE, scale_of, to_centres
from acclimate.data.images import Images
from acclimate.data.labels import positions
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike, atomic, write_text
from acclimate.support.outputs import Output
from acclimate.tasks.answers import Answer, Predictions, with_ending
from acclimate.tasks.detection.formats import MARK, Ids, is_signed, signed

CLASS_LIST = "classes.txt"
BACKGROUNDS = ("__background__", "N/A")

Categories = dict[int, dict[str, Any]]  # the entry in a COCO file for each class of the model


@dataclass(frozen=True, kw_only=True)
class BoxAnswer(Answer):
    """An answer whose `prediction` is M×6 boxes, with the corners in pixels."""

    size: tuple[int, int]
    classes: Sequence[str]
    threshold: float

    def fields(self, threshold: float | None = None) -> dict[str, Any]:
        threshold = self.threshold if threshold is None else threshold
        shown = self.prediction[self.prediction[:, SCORE] >= max(threshold, 1e-12)].tolist()
        boxes = [
            {"label": self.classes[int(row[CLASS])], "score": row[SCORE], "box": [round(x, 2) for x in row[CORNERS]]}
            for row in shown
        ]
        return super().fields() | {"boxes": boxes}


class BoxPredictions(Predictions):
    def __init__(self, items: list[str]) -> None:
        super().__init__(items)
        self._sizes: list[tuple[int, int]] = []
        self._about: dict[str, Any] = {"classes": (), "threshold": 0.0}
        self._ids = Ids({}, {})

    @classmethod
    def about(cls, images: Images) -> Self:
        predictions = cls(images.items)
        predictions._ids = getattr(images, "ids", None) or predictions._ids
        return predictions

    def append(self, domain: str, answer: Answer) -> None:
        """Add a photo's boxes as NumPy arrays. Small tensors left between a network's large ones fragment the heap."""
        assert isinstance(answer, BoxAnswer)
        super().append(domain, answer)
        rows = answer.prediction.numpy()
        rows = rows[rows[:, SCORE] > 0]
        self.boxes.append({"boxes": rows[:, CORNERS], "labels": rows[:, CLASS].astype(int), "scores": rows[:, SCORE]})
        self._sizes.append(answer.size)
        self._about.update(classes=answer.classes, threshold=answer.threshold)

    def save(self, path: PathLike) -> None:
        path = Path(path)
        self.check_destination(path)
        if path.suffix.lower() != ".json":
            self._save_yolo(path)
            return
        ids = [self._ids.photos.get(item, row + 1) for row, item in enumerate(self.items)]
        photos = zip(ids, self.items, self._sizes, self.domains, strict=True)
        images = (image_entry(number, item, size) | {"domain": domain} for number, item, size, domain in photos)
        mark = {"threshold": self._about["threshold"]}
        uses_zero = any((found["labels"] == 0).any() for found in self.boxes)
        categories = categories_of(self._about["classes"], self._ids.classes, uses_zero)
        with atomic(path) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(coco_text(mark, categories, images, self._annotations(ids, categories)))

    def _annotations(self, ids: Sequence[Any], categories: Categories) -> Iterator[dict[str, Any]]:
        count = 0
        for image_id, found in zip(ids, self.boxes, strict=True):
            columns = (found[key].tolist() for key in ("boxes", "labels", "scores"))
            for (left, top, right, bottom), label, score in zip(*columns, strict=True):
                box = [round(value, 4) for value in (left, top, right - left, bottom - top)]
                count += 1
                entry = {"id": count, "image_id": image_id, "category_id": categories[label]["id"]}
                yield entry | {"bbox": box, "area": round(box[2] * box[3], 2), "iscrowd": 0, "score": round(score, 5)}

    def _save_yolo(self, folder: Path) -> None:
        texts = {CLASS_LIST: "".join(f"{' '.join(name.split())}\n" for name in self._about["classes"])}
        for item, size, found in zip(self.items, self._sizes, self.boxes, strict=True):
            name = with_ending(item, ".txt")
            if name in texts:
                raise InputError(f"The boxes of {item} would go to {name}, which is taken. Rename it, or write .json.")
            shown = found["scores"] >= self._about["threshold"]
            corners = torch.from_numpy(found["boxes"][shown])
            centres = to_centres((corners / scale_of(corners, *size)).clamp(0, 1)).tolist()
            rows = zip(found["labels"][shown].tolist(), centres, strict=True)
            texts[name] = signed("".join(f"{label} {' '.join(f'{x:.6f}' for x in box)}\n" for label, box in rows))
        for name, text in texts.items():
            write_text(folder / name, text)

    @staticmethod
    def check_destination(path: Path) -> None:
        if path.suffix.lower() == ".json":
            Output("holds something other than acclimate's predictions", _is_predicted_coco).check(path)
            return
        if path.suffix.lower() in (".csv", ".txt", ".xml") or (path.exists() and not path.is_dir()):
            raise InputError(f"A detector writes COCO to a .json file, or YOLO's text files to a folder, not {path}.")
        files = [file for file in path.rglob("*.txt") if file.name != CLASS_LIST]
        for file in files:
            Output("is no prediction, or has been corrected since", _is_predicted).check(file)
        Output("exists, and no predictions lie beside it", lambda _: bool(files)).check(path / CLASS_LIST)


def holds_predictions(folder: Path) -> bool:
    return any(map(_is_predicted, folder.rglob("*.txt")))


def _is_predicted(file: Path) -> bool:
    return is_signed(file.read_text("latin-1"))


def image_entry(number: Any, name: str, size: Sequence[int]) -> dict[str, Any]:
    return {"id": number, "file_name": name, "height": size[0], "width": size[1]}


def categories_of(classes: Sequence[str], known: Mapping[str, Any], uses_zero: bool = False) -> Categories:
    """Return COCO categories by class index. Ids in `known` are kept; without any, object classes count from 1."""
    skips_zero = bool(classes) and classes[0].startswith(BACKGROUNDS)
    ids = {number: known[name] for name, number in positions(known, classes, "", strict=False).items()}
    first = 1 + max(map(int, known.values()), default=-skips_zero)
    numbers = range(skips_zero and not uses_zero, len(classes))
    return {number: {"id": ids.get(number, first + number), "name": classes[number]} for number in numbers}


def coco_text(
    mark: dict[str, Any], categories: Categories, images: Iterable[object], annotations: Iterable[object]
) -> Iterator[str]:
    """Yield a COCO file's JSON in pieces, so that a long file is never held whole."""
    yield json.dumps({"info": {MARK: mark}, "licenses": [], "categories": list(categories.values())})[:-1]
    for key, entries in (("images", images), ("annotations", annotations)):
        yield f', "{key}": ['
        yield from (f"{',' if row else ''}\n{json.dumps(entry)}" for row, entry in enumerate(entries))
        yield "]"
    yield "}\n"


def _is_predicted_coco(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).startswith(f'{{"info": {{"{MARK}": {{"threshold"'.encode())

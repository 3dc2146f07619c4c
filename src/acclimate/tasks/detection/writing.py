"""Predicted boxes as COCO's JSON or as YOLO's text files. Neither ever replaces somebody's labels."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from acclimate.backbones.detectors.boxes import CLASS, CORNERS, SCORE, scale_of, to_centres
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike, atomic, check_writable, write_text
from acclimate.tasks.answers import Answer, Predictions
from acclimate.tasks.detection.formats import MARK, is_signed, signed

CLASS_LIST = "classes.txt"
BACKGROUNDS = ("__background__", "N/A")


@dataclass(frozen=True, kw_only=True)
class BoxAnswer(Answer):
    """Its prediction is M×6, with the corners in pixels."""

    size: tuple[int, int]
    classes: Sequence[str]
    threshold: float

    def fields(self) -> dict[str, Any]:
        shown = self.prediction[self.prediction[:, SCORE] >= max(self.threshold, 1e-12)].tolist()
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

    def append(self, domain: str, answer: Answer) -> None:
        """As plain numbers. Small tensors left between a network's large ones fragment the heap."""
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
        photos = zip(self.items, self._sizes, self.domains, strict=True)
        images = (image_entry(row, item, size) | {"domain": domain} for row, (item, size, domain) in enumerate(photos))
        mark = {"threshold": self._about["threshold"]}
        with atomic(path) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(coco_text(mark, self._about["classes"], images, self._annotations()))

    def _annotations(self) -> Iterator[dict[str, Any]]:
        first = _first_id(self._about["classes"])
        count = 0
        for row, found in enumerate(self.boxes):
            for corners, label, score in zip(
                *(found[key].tolist() for key in ("boxes", "labels", "scores")), strict=True
            ):
                left, top, right, bottom = corners
                box = [round(value, 4) for value in (left, top, right - left, bottom - top)]
                count += 1
                ids = {"id": count, "image_id": row + 1, "category_id": first + label}
                yield ids | {"bbox": box, "area": round(box[2] * box[3], 2), "iscrowd": 0, "score": round(score, 5)}

    def _save_yolo(self, folder: Path) -> None:
        texts = {CLASS_LIST: "".join(f"{' '.join(name.split())}\n" for name in self._about["classes"])}
        for item, size, found in zip(self.items, self._sizes, self.boxes, strict=True):
            name = str(PurePosixPath(item).with_suffix(".txt"))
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
            if path.is_file() and path.stat().st_size and not _is_predicted_coco(path):
                raise InputError(f"{path} holds something other than acclimate's predictions. Write to another file.")
            check_writable(path)
            return
        if path.suffix.lower() in (".csv", ".txt", ".xml") or (path.exists() and not path.is_dir()):
            raise InputError(f"A detector writes COCO to a .json file, or YOLO's text files to a folder, not {path}.")
        for file in path.rglob("*.txt"):
            ours = file.name == CLASS_LIST or not file.stat().st_size or _is_predicted(file)
            if not ours:
                raise InputError(
                    f"{path} holds {file.name}, which is no prediction, or has been corrected since. "
                    "Write to another folder."
                )
        check_writable(path / CLASS_LIST)


def holds_predictions(folder: Path) -> bool:
    return any(map(_is_predicted, folder.rglob("*.txt")))


def _is_predicted(file: Path) -> bool:
    return is_signed(file.read_text("latin-1"))


def image_entry(row: int, name: str, size: Sequence[int]) -> dict[str, Any]:
    return {"id": row + 1, "file_name": name, "height": size[0], "width": size[1]}


def coco_text(
    mark: dict[str, Any], classes: Sequence[str], images: Iterable[object], annotations: Iterable[object]
) -> Iterator[str]:
    """In pieces, so that a long file is never held whole."""
    named = enumerate(classes, _first_id(classes))
    categories = [{"id": number, "name": name} for number, name in named if not name.startswith(BACKGROUNDS) or number]
    yield json.dumps({"info": {MARK: mark}, "licenses": [], "categories": categories})[:-1]
    for key, entries in (("images", images), ("annotations", annotations)):
        yield f', "{key}": ['
        yield from (f"{',' if row else ''}\n{json.dumps(entry)}" for row, entry in enumerate(entries))
        yield "]"
    yield "}\n"


def _first_id(classes: Sequence[str]) -> int:
    """COCO counts from 1. A detector whose output 0 is no object does so already."""
    return 0 if classes and classes[0].startswith(BACKGROUNDS) else 1


def _is_predicted_coco(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).startswith(f'{{"info": {{"{MARK}": {{"threshold"'.encode())

"""Label files as labelling tools export them: COCO, Pascal VOC, CVAT's own XML, and YOLO."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple
from xml.etree import ElementTree

from acclimate.backbones.detectors.boxes import CROWD, DIFFICULT, OBJECT
from acclimate.data.class_tables import ClassTable
from acclimate.data.text import read_text
from acclimate.support.errors import InputError, brief

MAX_BYTES = 2**30  # COCO's own training set takes half of that
CHECKSUM = 6  # digits
MARK = "acclimate"  # the key in a COCO file's "info", under which acclimate says what it wrote


class Category(NamedTuple):
    """A class as a file has it: by name, by number, or both."""

    name: str | None
    number: int | None = None


class Box(NamedTuple):
    corners: Sequence[float]
    label: Category
    score: float = OBJECT


@dataclass(frozen=True)
class PhotoLabels:
    """What a file says of one photo."""

    where: str
    boxes: list[Box] = field(default_factory=list)
    size: tuple[int, int] | None = None  # the height and width that it states
    fractions: bool = False  # whether the corners are shares of the sides, and not pixels
    upright: bool = False  # whether the format says that they follow the photo's EXIF tag already
    predicted: bool = False
    classes: tuple[str, ...] = ()  # the classes that were annotated, if the file lists them


class Ids(NamedTuple):
    """A COCO file's image and category ids by name. pycocotools matches predictions to the file by them."""

    photos: Mapping[str, Any]
    classes: Mapping[str, Any]


class LabelSet(NamedTuple):
    """The labels of many photos: from one export, or from a file for each photo."""

    where: str
    kind: str
    photos: dict[Any, PhotoLabels]  # in the file's order: by its name for each photo, or by row once they are paired
    classes: tuple[str, ...]  # in their declared order, if there is one
    finished: bool = False  # whether it lists only reviewed photos. CVAT exports all photos of a task.
    mark: Mapping[str, Any] = MappingProxyType({})  # what acclimate noted, if it wrote the file
    ids: Ids | None = None


def read_export(path: Path) -> LabelSet | None:
    """Read a COCO JSON or CVAT XML file. Return None for JSON or XML that holds something else."""
    if path.suffix.lower() == ".json":
        with _reading(path):
            content = json.loads(_bytes(path), object_hook=_without_outline)
        is_coco = isinstance(content, dict) and content.keys() >= {"images", "annotations", "categories"}
        return _coco(content, path) if is_coco else None
    root = _xml(path)
    return _cvat(root, path) if root.tag == "annotations" else None


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    """Drop the polygons of an object that has a box. They are most of a COCO file, and take ten times its bytes."""
    if entry.get("bbox"):
        entry.pop("segmentation", None)
    return entry


def _coco(content: dict[str, Any], path: Path) -> LabelSet:
    """Parse a COCO file. In one that `predict` wrote, boxes below its recorded threshold are dropped."""
    with _reading(path):
        info = content.get("info")
        info = info if isinstance(info, dict) else {}
        mark = info.get(MARK, {})
        predicted = "threshold" in mark
        label_studio = info.get("contributor") == "Label Studio"
        classes = {str(entry["id"]): Category(str(entry["name"]), int(entry["id"])) for entry in content["categories"]}
        boxes: dict[str, list[Box]] = {str(image["id"]): [] for image in content["images"]}
        if len(boxes) < len(content["images"]):
            raise ValueError("two of its images have one id")
        for entry in content["annotations"]:
            for key, known in (("image_id", boxes), ("category_id", classes)):
                if str(entry[key]) not in known:
                    raise ValueError(f"an annotation has the {key} {entry[key]}, which the file does not list")
            if entry.get("score", 1) >= mark.get("threshold", 0):
                # CVAT, whose entries have attributes, sets iscrowd to say that a mask is run-length coded.
                crowd = int(entry.get("iscrowd", 0)) and "attributes" not in entry
                box = Box(_coco_corners(entry), classes[str(entry["category_id"])], CROWD if crowd else OBJECT)
                boxes[str(entry["image_id"])].append(box)
        photos = {}
        for image in content["images"]:
            name = str(image["file_name"])
            if name in photos:
                raise ValueError(f"it lists {name} twice")
            size = _size(image.get("height"), image.get("width"))
            own = boxes[str(image["id"])]
            photos[name] = PhotoLabels(path.name, own, size, upright=bool(mark) or label_studio, predicted=predicted)
    names = tuple(str(own.name) for own in sorted(classes.values(), key=lambda own: own.number or 0))
    ids = Ids(
        {str(image["file_name"]): image["id"] for image in content["images"]},
        {str(entry["name"]): entry["id"] for entry in content["categories"]},
    )
    return LabelSet(str(path), "COCO", photos, names, label_studio or predicted, mark, ids)


def _coco_corners(entry: dict[str, Any]) -> list[float]:
    if not entry.get("bbox") and isinstance(entry.get("segmentation"), list):
        return _around(_numbers([value for polygon in entry["segmentation"] for value in polygon]))
    left, top, width, height = _numbers(entry["bbox"])
    return _rotated([left, top, left + width, top + height], (entry.get("attributes") or {}).get("rotation", 0))


def _rotated(corners: list[float], degrees: Any) -> list[float]:
    """Return the axis-aligned box around one that CVAT has rotated about its centre."""
    if not float(degrees):
        return corners
    left, top, right, bottom = corners
    cos, sin = (abs(part(math.radians(float(degrees)))) for part in (math.cos, math.sin))
    across = (cos * (right - left) + sin * (bottom - top)) / 2
    down = (sin * (right - left) + cos * (bottom - top)) / 2
    x, y = (left + right) / 2, (top + bottom) / 2
    return [x - across, y - down, x + across, y + down]


def _cvat(root: ElementTree.Element, path: Path) -> LabelSet:
    with _reading(path):
        if root.find("track") is not None:
            raise ValueError("it holds a video's tracks. Export it as 'CVAT for images', or as COCO")
        photos = {}
        for image in root.findall("image"):
            shapes = (shape for shape in image if shape.tag != "tag")
            boxes = [Box(_cvat_corners(shape), Category(shape.attrib["label"])) for shape in shapes]
            size = _size(image.get("height"), image.get("width"))
            photos[image.attrib["name"]] = PhotoLabels(path.name, boxes, size)
    return LabelSet(str(path), "CVAT", photos, tuple(name.text or "" for name in root.findall("meta//label/name")))


def _cvat_corners(shape: ElementTree.Element) -> list[float]:
    if shape.tag == "polygon":
        return _around(_numbers(shape.attrib["points"].replace(";", ",").split(",")))
    if shape.tag != "box":
        raise ValueError(f"it holds a {shape.tag}, which is no box or polygon. Export it as COCO")
    return _rotated(_numbers([shape.attrib[name] for name in ("xtl", "ytl", "xbr", "ybr")]), shape.get("rotation", 0))


def read_voc(path: Path) -> PhotoLabels:
    """Read a Pascal VOC file. An empty file, like one without objects, means that the photo has none."""
    if not _bytes(path).strip():
        return PhotoLabels(path.name)
    root = _xml(path)
    with _reading(path):
        if root.tag != "annotation":
            raise ValueError("it is not Pascal VOC")
        boxes = []
        for thing in root.findall("object"):
            texts = [thing.findtext(f"bndbox/{name}", "").strip() for name in ("xmin", "ymin", "xmax", "ymax")]
            corners = _numbers(texts)
            # Pixels count from 1, but CVAT's decimals from 0. A single pixel is a stray click, and stays without size.
            if all(map(str.isdecimal, texts)) and corners[:2] != corners[2:]:
                corners[:2] = (value - (value > 0) for value in corners[:2])
            difficult = thing.findtext("difficult", "").strip().lower() in ("1", "true")
            boxes.append(Box(corners, Category(thing.findtext("name", "").strip()), DIFFICULT if difficult else OBJECT))
        return PhotoLabels(path.name, boxes, _size(root.findtext("size/height"), root.findtext("size/width")))


class ClassNames(NamedTuple):
    """What the numbers in YOLO's rows stand for."""

    path: Path
    by_number: dict[int, str]
    from_yaml: bool = False  # ultralytics' own form, under which boxes follow the EXIF tag
    has_keypoints: bool = False


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML mapping with every scalar as text, so that a class called "no" or "007" keeps its name."""
    import yaml

    try:
        content = yaml.load(read_text(path, quiet=True), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}") from error
    return content if isinstance(content, dict) else {}


def read_names(path: Path) -> ClassNames | None:
    """Read class names from a data.yaml or a class table. Return None for YAML without `names`."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return ClassNames(path, ClassTable.read(path).by_output())
    content = read_yaml(path)
    names = content.get("names")
    if not isinstance(names, dict | list):
        return None
    with _reading(path):
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return ClassNames(path, {int(number): str(name) for number, name in pairs}, True, "kpt_shape" in content)


def read_yolo(path: Path, names: ClassNames | None) -> PhotoLabels:
    """Read a YOLO label file. A row has a class, then a centre, a size and an optional score, or a polygon."""
    boxes = []
    scored = False
    seen = set()
    content = read_text(path, quiet=True) if path.stat().st_size else ""
    for line, text in enumerate(content.splitlines(), 1):
        if not text.strip():
            continue
        with _reading(f"{path}, line {line}"):
            number, *values = _numbers(text.split())
            if names and names.has_keypoints:
                values = values[:4]
            if number % 1 or number < 0 or len(values) < 4 or (len(values) > 5 and len(values) % 2):
                raise ValueError("a row must be a class's number, then x, y, width and height from 0 to 1")
            if names and number not in names.by_number:
                raise ValueError(f"{names.path} has no class {number:.0f}")
        if (number, *values) in seen:  # ultralytics drops a repeated row
            continue
        seen.add((number, *values))
        scored = scored or (len(values) == 5 and 0 < values[4] < 1)
        x, y, width, height = values[:4]
        corners = _around(values) if len(values) > 5 else [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        boxes.append(Box(corners, Category(names.by_number[int(number)] if names else None, int(number))))
    upright = is_signed(content) or bool(names and names.from_yaml)
    return PhotoLabels(path.name, boxes, fractions=True, upright=upright, predicted=scored or is_signed(content))


def signed(rows: str) -> str:
    """Return YOLO's rows with a checksum as further decimals of the last number, since the format has no comments.

    It marks a prediction wherever the file is copied, and any correction breaks it.
    """
    return rows and f"{rows.rstrip()}{zlib.crc32(' '.join(rows.split()).encode()) % 10**CHECKSUM:0{CHECKSUM}}\n"


def is_signed(rows: str) -> bool:
    return len(rows.strip()) > CHECKSUM and signed(rows.rstrip()[:-CHECKSUM]).split() == rows.split()


def _around(points: list[float]) -> list[float]:
    return [min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])]


def _numbers(values: Sequence[Any]) -> list[float]:
    """Parse values as finite floats. Text may have a decimal comma."""
    numbers = [float(value.replace(",", ".") if isinstance(value, str) else value) for value in values]
    if not all(map(math.isfinite, numbers)):
        raise ValueError("a box has a value that is not finite")
    return numbers


def _size(height: Any, width: Any) -> tuple[int, int] | None:
    """Return the stated height and width, or None where a tool wrote zeros or nothing."""
    high, wide = map(round, _numbers([height or 0, width or 0]))
    return (high, wide) if high > 0 and wide > 0 else None


def _xml(path: Path) -> ElementTree.Element:
    """Parse an XML file. If it declares no encoding, `read_text` detects the one that its author's system used."""
    content = _bytes(path)
    with _reading(path):
        declared = b"encoding" in content[:60]
        return ElementTree.fromstring(content.lstrip() if declared else read_text(path, quiet=True).lstrip())


def _bytes(path: Path) -> bytes:
    with _reading(path):
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES // 2**20:,} MiB for a label file")
        return path.read_bytes()


@contextmanager
def _reading(where: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"Cannot read {where}: an entry lacks {error}.") from error
    except (ValueError, TypeError, AttributeError, OSError, RecursionError, ElementTree.ParseError) as error:
        raise InputError(f"Cannot read {where}: {brief(error)}.") from error

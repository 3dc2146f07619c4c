"""Telling labels that a person gave from acclimate's own predictions."""

import numpy as np

from acclimate.data.images import Images
from acclimate.data.lists import Finder
from acclimate.data.readers.binary import IDX
from acclimate.data.text import read_text, records_in
from acclimate.support.rows import Stats
from acclimate.tasks import Task

MARKS = {"domain", "confidence"}  # the columns that `predict` writes beside "item" and "label"
CONFIRMED = "confirmed"
NO = {"", "no", "n", "false", "0", "-", "?", "na", "n/a", "nan"}
CLOSE_CALL = 0.4  # between the two largest logits: odds of 60 to 40
LUCKY = 10  # close calls in a row, which come out right by chance in under 1 % of cases
HOW_TO_CONFIRM = (
    f"Add a column '{CONFIRMED}' with yes in each row that you have checked, or save each checked mask again from your "
    "labelling tool."
)


def label_text(images: Images) -> str:
    """The label list, if the labels came from one in text."""
    path = images.label_file
    if path is None or path.suffix.lower() == ".npy" or IDX.search(path.name):
        return ""
    return read_text(path, quiet=True)


def provenance(images: Images) -> tuple[np.ndarray, np.ndarray]:
    """Which labels are declared to be unconfirmed predictions, and which a person has marked as confirmed."""
    items = images.items
    predicted = np.array([item in images.predicted for item in items], bool)
    confirmed = np.zeros(len(items), bool)
    text = label_text(images)
    if images.label_file is None or not any(word in text.casefold() for word in (*MARKS, CONFIRMED)):
        return predicted & images.known.numpy(), confirmed
    find = Finder(items)
    for row in map(dict, records_in(text, images.label_file, {"item", "label"}) or ()):
        found = find(row["item"]) if row["item"] else []
        if row.get(CONFIRMED, "").casefold() not in NO:
            confirmed[found] = True
        elif row.keys() >= MARKS and row["domain"]:
            predicted[found] = True
    return predicted & ~confirmed & images.known.numpy(), confirmed


def echoes(task: Task, stats: Stats) -> bool:
    """Whether the labels are these very answers, though no file says so: they agree on every close call too."""
    if "margins" not in stats or task.scoring.errors_in(stats).any():
        return False
    return int((stats["margins"] < CLOSE_CALL).sum()) >= LUCKY

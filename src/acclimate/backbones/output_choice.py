"""Which of several tensors that a network returns is its answer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from acclimate.backbones.outputs import Key, as_rows, tensors_in
from acclimate.support.errors import InputError, listing
from acclimate.support.readings import ambiguous, settle

USUAL_NAMES = ("logits", "out", "output", "outputs", "pred", "preds", "prediction", "predictions", "scores")


class Wanted(NamedTuple):
    """What is known of the wanted output before the network runs."""

    key: Key  # as the user gave it
    suits: Callable[[int, bool], bool]  # whether the task and the classes allow this width, as maps or as a row
    classes: Sequence[str] = ()  # their names, if anybody has given them
    any_size: bool = False  # whether images keep their proportions, so that its inputs have many sizes
    heads: Sequence[str] = ()  # those of a saved model, whose profile was measured with them
    old_format: bool = False  # formats 1 and 2 store neither output nor head, so fixed rules choose them


class Lineage(TorchFunctionMode):
    """Follows which marked tensors each later one is computed from. Unlike autograd, it sees through `detach`."""

    def __init__(self) -> None:
        super().__init__()
        self._marks = WeakIdKeyDictionary()

    def of(self, tensor: Tensor) -> frozenset[int]:
        return self._marks.get(tensor, frozenset())

    def mark(self, tensor: Tensor, number: int) -> None:
        self._marks[tensor] = self.of(tensor) | {number}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        marks = frozenset[int]().union(*map(self.of, tensors_in([args, kwargs]).values()))
        written = args[0] if func is Tensor.__setitem__ else result
        for tensor in tensors_in([written]).values():
            self._marks[tensor] = marks
        return result


def given_key(found: Mapping[Key, Tensor], key: Key) -> Key:
    """Return the key in `found` that the user means by a key or an index. Either may be given as text."""
    keys = {str(own): own for own in found}
    if str(key) in keys:
        return keys[str(key)]
    if str(key).removeprefix("-").isdecimal() and -len(found) <= int(str(key)) < len(found):
        return list(found)[int(str(key))]
    has = "one tensor" if list(found) == [None] else listing(keys)
    raise InputError(f"The network has no output '{key}' with one row per image. It returns {has}.")


def candidates(found: Mapping[Key, Tensor], wanted: Wanted, lineage: Lineage) -> list[Key]:
    """Return the keys of the outputs that may be the prediction. If only one remains, record it with `settle`."""
    left = {key: as_rows(tensor) for key, tensor in found.items()}

    def narrow(keep: Callable[[Key], bool]) -> None:
        nonlocal left
        left = {key: tensor for key, tensor in left.items() if keep(key)} or left

    def feeds_another(key: Key) -> bool:
        """Whether an output of another width is computed from it, as logits are from features.

        A coarse prediction that is later refined has the same width, and so is not ruled out.
        """
        others = (other for other in left if left[other].shape[1] != left[key].shape[1])
        return any(lineage.of(found[key]) < lineage.of(found[other]) for other in others)

    def repeats_another(key: Key) -> bool:
        return any(_follows_from(left[key], left[other]) for other in left if other != key)

    narrow(lambda key: wanted.suits(left[key].shape[1], left[key][0, 0].numel() > 1))
    count = len(left)
    narrow(lambda key: "aux" not in str(key).lower())
    narrow(lambda key: key in USUAL_NAMES)
    by_name = len(left) < count
    narrow(lambda key: not feeds_another(key))
    narrow(lambda key: not repeats_another(key))
    key, first = next(iter(left.items()))
    if not all(torch.equal(first, other) for other in list(left.values())[1:]):
        return list(left)
    if by_name:
        return [settle("output", key, "declared", "its name")]
    return [settle("output", key, "proven", "the only tensor that can be the answer")]


def undecided(widths: Mapping[Key, int]) -> InputError:
    first, *others = (f"its output {key!r}, {width} wide" for key, width in widths.items())
    remedy = "Say which of these tensors it is, with --output KEY or output=KEY."
    return ambiguous("The network's answer", first, ", or ".join(others), remedy)


def _follows_from(derived: Tensor, logits: Tensor) -> bool:
    if derived.shape != logits.shape or torch.allclose(derived, logits):
        return False
    return any(torch.allclose(derived, own) for own in (logits.softmax(1), logits.log_softmax(1), logits.sigmoid()))

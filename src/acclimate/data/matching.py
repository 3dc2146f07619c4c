"""Matching labels to a model's output indices."""

from collections.abc import Collection, Mapping, Sequence

from acclimate.data import wordnet
from acclimate.data.labels import (
    UNLABELLED,
    Label,
    Numbered,
    Remembered,
    UnknownClassError,
    Written,
    are_numbers,
    bare_number,
    check_known,
    classes_of,
    numerals,
    positions,
    whole_number,
)
from acclimate.support.errors import InputError, listing
from acclimate.support.readings import Reading, ambiguous, settle

CLASS_ORDER = "class order"  # its value is the data's name for each output
LABELS = "labels"  # its value is one of the following
NAMES = "class names"
POSITIONS = "positions"
NAMED_BY_POSITION = "names that are positions"
WORDNET_IDS = "WordNet ids"
NAME_THE_OUTPUTS = "Name the network's outputs in their order, with --classes FILE or classes=[...]."


class UnknownOrderError(InputError):
    """The network's outputs have no names, and the data's classes fit them in two orders."""


def match(labels: Sequence[Label], classes: Sequence[str], where: str, remembered: Remembered) -> dict[Label, int]:
    """Map each label to an output index or UNLABELLED. Numeric labels are read all as names or all as indices."""
    found = set(labels)
    texts = {label for label in found if isinstance(label, str) and bare_number(label) is None}
    if texts and remembered is not None and is_nameless(classes, remembered):
        classes = _output_names(texts, _tables(labels), len(classes), where, remembered)
    table = positions(found, classes, where, strict=False)
    table |= {label: UNLABELLED for label in found - table.keys() if (bare_number(label) or 0) < 0}
    given = {label for label in found if table.get(label) != UNLABELLED}
    numbers = {label: number for label in given if (number := whole_number(label)) is not None}

    if remembered is None:
        settle(LABELS, NAMES, "declared", where)
        settle(CLASS_ORDER, list(classes), "declared", "the labels' names, sorted")
    elif numbers and _are_positions(numbers, len(given) > len(numbers), table, classes, where, remembered):
        table |= numbers
    elif by_id := wordnet.positions_of(given - table.keys(), classes, where):
        settle(LABELS, WORDNET_IDS, "declared", "ImageNet's table of classes")
        table |= by_id
    elif given:
        settle(LABELS, NAMES, "proven", "each label names a class")
        if any(table.get(label) != number for label, number in numbers.items()):
            settle(CLASS_ORDER, list(classes), "proven", "the labels' numbers name classes")
    check_known(found - table.keys(), classes, where)
    return table


def is_nameless(classes: Sequence[str], remembered: Mapping[str, Reading]) -> bool:
    """Return whether the classes are only the default "0", "1" and so on, which nobody has given as names."""
    return "classes" not in remembered and tuple(classes) == numerals(len(classes))


def remembered_order(count: int, remembered: Mapping[str, Reading]) -> tuple[str, ...]:
    order = remembered[CLASS_ORDER].value if CLASS_ORDER in remembered else ()
    return tuple(order) if len(order) == count else ()


def _tables(labels: Sequence[Label]) -> set[tuple[str, ...]]:
    by_identity = {id(label.table): label.table for label in labels if isinstance(label, Numbered)}
    return set(by_identity.values())


def _output_names(
    texts: Collection[str], tables: set[tuple[str, ...]], count: int, where: str, remembered: Mapping[str, Reading]
) -> Sequence[str]:
    """Return the data's class name for each output of a network whose outputs have no names."""
    if order := remembered_order(count, remembered):
        return settle(CLASS_ORDER, list(order), remembered[CLASS_ORDER].origin, remembered[CLASS_ORDER].basis)
    by_number = numerals(count)
    whole = [table for table in tables if len(table) == count]
    if len(whole) == 1:
        numbers = [whole_number(name) for name in whole[0]]
        if set(numbers) == set(range(count)) and numbers != list(range(count)):
            raise _two_orders(where, whole[0])
        return settle(CLASS_ORDER, list(whole[0]), "declared", "the data set's own numbers")
    if all(map(wordnet.is_id, texts)):
        return by_number
    if words := next((table for table in tables if not are_numbers(table)), None):
        refusal = ambiguous(
            f"{where} numbers {len(words)} classes, and the network has {count} outputs without names. '{words[-1]}'",
            f"output {len(words) - 1}",
            "another, if the network was trained on other classes",
            NAME_THE_OUTPUTS,
        )
        raise UnknownClassError(str(refusal))
    # Padded with zeros, or numbered by the data set itself, the names have one order only.
    in_order = any(len(table) > 10 and table == numerals(len(table)) for table in tables)
    digits = {text for text in texts if text.isdecimal()}
    if digits and not in_order and digits <= set(by_number):
        as_text = sorted(by_number)
        if any(as_text[int(text)] != text for text in digits):
            raise _two_orders(where, as_text)
    return by_number


def _two_orders(where: str, other: Sequence[str]) -> UnknownOrderError:
    refusal = ambiguous(
        f"{where}: the classes are numbers, and the network's outputs have no names. Their order",
        f"by number ({listing(numerals(len(other)), 4)})",
        f"as a loader such as ImageFolder sorts them ({listing(other, 4)})",
        NAME_THE_OUTPUTS,
    )
    return UnknownOrderError(str(refusal))


def _are_positions(
    numbers: Mapping[Label, int],
    beside_words: bool,
    named: Mapping[Label, int],
    classes: Sequence[str],
    where: str,
    remembered: Mapping[str, Reading],
) -> bool:
    """Return whether numeric labels are output indices. `named` maps those that are also class names to the class."""
    if not all(0 <= number < len(classes) for number in numbers.values()):
        return False
    means = {label.means if isinstance(label, Written) else None for label in numbers}
    if means == {"position"}:
        settle(LABELS, POSITIONS, "declared", where)
        return True
    are_text = any(bare_number(label) is None for label in numbers)
    clashes = [label for label, number in numbers.items() if named.get(label, number) != number]
    if (are_text and beside_words) or (clashes and (are_text or beside_words or means == {"name"})):
        return False
    learnt = _learnt_from_labels(classes, remembered)
    all_named = all(label in named for label in numbers)
    if (learnt and are_numbers(classes)) or (all_named and (learnt or not clashes)):
        return False
    in_a_list = any(isinstance(label, Written) for label in numbers)
    if all_named or (clashes and in_a_list and are_numbers(classes)):
        label = min(clashes, key=numbers.__getitem__)
        remedy = "Give the labels as text, which is always a name, or rename the classes with --classes."
        if in_a_list:
            remedy = "Give its column the heading 'class name' or 'class index', or rename the classes with --classes."
        raise ambiguous(
            f"{where}: the label {label}",
            f"the class named '{classes[named[label]]}'",
            f"the class at that position, '{classes[numbers[label]]}'",
            remedy,
        )
    settle(LABELS, NAMED_BY_POSITION if are_text else POSITIONS, "proven", "they count the outputs, and are not names")
    return True


def _learnt_from_labels(classes: Sequence[str], remembered: Mapping[str, Reading]) -> bool:
    """Return whether the class names came from the model's own labels. `train` sorts the names that it finds."""
    if remembered_order(len(classes), remembered) == tuple(classes):
        return True
    by_user = "classes" in remembered and remembered["classes"].origin == "given"
    return not by_user and classes_of(classes) == tuple(classes)

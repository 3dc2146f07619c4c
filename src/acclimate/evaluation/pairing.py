"""Whether another pairing of labels and classes would score far higher.

A shift sends many classes to a few. Labels in the wrong order send each class to another of its own.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from acclimate.support.errors import listing

Confusion = Counter[tuple[int, int]]  # by the true class and the answer

LEAST_LABELS = 4  # of a class, to tell where it goes
TAKEN, KEPT = 0.6, 0.2  # a moved class: the least share predicted as one other class, the most as itself
MANY = 4  # classes that have moved, which no shift does without merging some
GAINED, LEAST_GAINED = 0.3, 8  # the least that another class order must gain: a share of the labels, and a count
REMEDY = "Name the network's outputs in their true order with --classes, or correct the labels."


def mispairing(confusion: Confusion, classes: Sequence[str]) -> str | None:
    right = sum(count for (true, answer), count in confusion.items() if true == answer)
    total = confusion.total()
    for how, order in _orders(classes):
        hits = {true: count for (true, answer), count in confusion.items() if answer == order[true]}
        gained = sum(hits.values()) - right
        if gained >= max(LEAST_GAINED, GAINED * total) and sum(order[true] != true for true in hits) >= MANY:
            return (
                f"{right / total:.0%} of the answers are right, and {(right + gained) / total:.0%} if {how}. {REMEDY}"
            )
    moves = _moves(confusion)
    if len(moves) >= MANY or any(_returns(moves, start) for start in moves):
        pairs = listing((f"'{classes[true]}' as '{classes[answer]}'" for true, answer in moves.items()), most=4)
        return f"The network tells the classes apart, but answers {pairs}. {REMEDY}"
    return None


def _orders(classes: Sequence[str]) -> Iterator[tuple[str, list[int]]]:
    """Yield common wrong class orders, as (description, output index of each label). One image a class suffices."""
    positions = range(len(classes))
    by_text = sorted(positions, key=classes.__getitem__)
    yield "the outputs follow the names sorted as text", sorted(positions, key=by_text.__getitem__)
    yield "the labels follow the names sorted as text", by_text
    yield "the labels count from 1", [(position - 1) % len(classes) for position in positions]
    yield "the outputs start with one more class", [(position + 1) % len(classes) for position in positions]


def _moves(confusion: Confusion) -> dict[int, int]:
    """Map each class that is mostly predicted as another to that class, if it is no other class's top prediction."""
    answers: dict[int, Counter[int]] = defaultdict(Counter)
    for (true, answer), count in confusion.items():
        answers[true][answer] += count
    commonest = {true: counts.most_common(1)[0][0] for true, counts in sorted(answers.items())}
    takers = Counter(commonest.values())
    moves = {}
    for true, answer in commonest.items():
        labels = answers[true].total()
        whole = answers[true][answer] >= TAKEN * labels and answers[true][true] <= KEPT * labels
        if labels >= LEAST_LABELS and whole and takers[answer] == 1:
            moves[true] = answer
    return moves


def _returns(moves: dict[int, int], start: int) -> bool:
    """Whether following the moves from `start` leads back to it, as in a swap."""
    position = moves[start]
    while position in moves and position != start:
        position = moves[position]
    return position == start

"""Deciding which class each mask value means: from options, a class table, the model's file or the masks."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from acclimate.data.class_tables import ClassTable
from acclimate.data.labels import UNLABELLED, numerals, positions
from acclimate.support import progress
from acclimate.support.errors import InputError, listing
from acclimate.support.readings import Origin, Reading, ambiguous, settle
from acclimate.tasks.segmentation.legend import UNKNOWN, Legend, nearest
from acclimate.tasks.segmentation.naming import FLAG, Names, names_by_colour, names_by_number, parse_value
from acclimate.tasks.segmentation.reading import OWN_COLOURS
from acclimate.tasks.segmentation.values import COLOUR, RINGING, Histogram, MaskStats, View, as_text, unpacked
from acclimate.tasks.segmentation.windows import VOID

NAME = "mask values"
MODEL = "the model's file"
NO_CLASS = {"void", "unlabelled", "unlabeled", "ignore"}  # unless the model has such a class
RARE_CLASS = 64  # the pixels in one mask from which a rare value near the common indices counts as a class


@dataclass(frozen=True)
class ValueMap:
    """A proposed mapping from mask values to class names, with its source."""

    names: Names
    origin: Origin
    basis: str
    by_colour: bool = False  # whether it is a table's colours, even if they are all grey
    view: View = "shown"  # in which it explains the masks, once it has been fitted to them
    exact: bool = False  # whether it explains every pixel, and not only all but a few stray ones

    @classmethod
    def remembered(cls, readings: Mapping[str, Reading]) -> "ValueMap | None":
        if (reading := readings.get(NAME)) is None:
            return None
        return cls({parse_value(value): name for value, name in reading.value.items()}, reading.origin, MODEL)

    @property
    def has_colours(self) -> bool:
        return self.by_colour or max(self.names) >= COLOUR

    def __str__(self) -> str:
        return f"{_as_flag(self.names)} ({self.basis})"


@dataclass(frozen=True)
class Resolver:
    """Decides what the mask values of the data set `where` mean, for a model with `classes` or (None) a new one."""

    where: str
    stats: MaskStats
    classes: Sequence[str] | None
    readings: Mapping[str, Reading]  # the model's

    def decide(self, given: Names | None, table: ClassTable | None, nearby: Sequence[ClassTable]) -> Legend:
        if not self._histogram("shown").found and self.classes is not None:
            settle("predicted masks", "the model's classes", "declared", "their palette")
            return Legend(tuple(self.classes), {})
        if given is not None:
            fit = self._required([ValueMap(given, "given", FLAG)])
        elif table is not None:
            fit = self._required(self._from_table(table, "given"))
        else:
            fit = self._inferred(nearby)
        legend = self._legend(fit)
        if self.stats.lossy:
            legend.check_survives_jpeg(self.stats.lossy)
        if strays := sorted(self._histogram(fit.view).minor.keys() - legend.meanings.keys()):
            progress.note(f"Note: a few stray pixels in the masks count as void: {listing(map(as_text, strays), 4)}.")
        value = {as_text(value): name for value, name in _names_in(legend).items()}
        settle(NAME, value, fit.origin, fit.basis)
        return legend

    def _histogram(self, view: View) -> Histogram:
        own = self.stats.own if self.classes is None else OWN_COLOURS[: len(self.classes)]
        return self.stats.histograms[view].without(set(own))

    def _views(self, mapping: ValueMap | None = None) -> list[View]:
        count = len(self.classes) if self.classes else None
        if mapping is None:
            return self.stats.views(count)
        return self.stats.views(count, mapping.has_colours, mapping.basis == FLAG)

    @property
    def _reduces(self) -> bool:
        """Whether the model's config says that 0 is void. That holds for its own classes, and not for new ones."""
        reading = self.readings.get("reduce labels")
        if reading is None or not reading.value:
            return False
        if (remembered := ValueMap.remembered(self.readings)) and remembered.names.get(0):
            return False  # it has been trained on other masks since
        return self.classes is not None or 0 not in self._histogram(self._views()[0]).found

    def _from_table(self, table: ClassTable, origin: Origin) -> list[ValueMap]:
        starts_at_one = self._reduces and not _is_void(table.entries[0].name)
        names = names_by_number(table, first=int(starts_at_one))
        if self._reduces:
            names.setdefault(0, None)
        mappings = [ValueMap(names, origin, str(table.path))]
        if colours := names_by_colour(table):
            mappings.insert(0, ValueMap(colours, origin, str(table.path), by_colour=True))
        return mappings

    def _fit(self, mappings: Iterable[ValueMap]) -> ValueMap | None:
        """Return the first mapping that explains the masks exactly, or else the first that explains them at all."""
        fits = [fit for mapping in mappings for view in self._views(mapping) if (fit := self._fit_in(view, mapping))]
        return max(fits, key=lambda fit: fit.exact, default=None)

    def _fit_in(self, view: View, mapping: ValueMap) -> ValueMap | None:
        histogram = self._histogram(view)
        names = _completed(mapping, histogram)
        if _unknown(names, histogram):
            return None
        return replace(mapping, names=names, view=view, exact=histogram.found <= names.keys())

    def _required(self, mappings: Sequence[ValueMap]) -> ValueMap:
        if fit := self._fit(mappings):
            return fit
        in_colour = max(self._histogram(self._views()[0]).found, default=0) >= COLOUR
        mapping = mappings[0] if in_colour or self.stats.renumbered else mappings[-1]
        raise self._misfit(mapping, self._histogram(self._views(mapping)[0]))

    def _inferred(self, nearby: Sequence[ClassTable]) -> ValueMap:
        """Without options, prefer a nearby table, then the values in the model's file, then what the masks prove."""
        remembered = ValueMap.remembered(self.readings)
        known = self._fit([remembered]) if remembered else None
        if declared := self._declared(nearby, known):
            return declared
        if known and not known.exact:
            with suppress(InputError):  # what looks like strays may be thin objects of another value
                if (proven := self._proven(remembered)).exact:
                    return proven
        if known:
            return known
        if nearby:
            return self._required(self._from_table(nearby[0], "declared"))
        return self._proven(remembered)

    def _declared(self, nearby: Sequence[ClassTable], known: ValueMap | None) -> ValueMap | None:
        """Return the fit of a nearby class table, or None. Tables must agree with each other and with given values."""
        given = known if known and known.origin == "given" else None
        fits = []
        for table in nearby:
            fit = self._fit(self._from_table(table, "declared"))
            if fit is None or (known and known.exact and not fit.exact):
                continue
            if given and self._unrelated(table):
                continue
            if table.is_plain:
                self._check_list(table, fit)
            fits.append(fit)
        if not fits:
            return None
        for other in [*fits[1:], *filter(None, [given])]:
            self._check_agree(fits[0], other)
        return given or fits[0]

    def _unrelated(self, table: ClassTable) -> bool:
        """Whether the table names none of the model's classes."""
        if self.classes is None:
            return False
        return not positions([row.name for row in table.entries], self.classes, str(table.path), strict=False)

    def _check_list(self, table: ClassTable, fit: ValueMap) -> None:
        """Refuse a plain list of names that may belong to other data, or may leave out the background."""
        legend = self._legend(fit)
        remedy = f"Give --labels {table.path} if it is right, or else {FLAG}."
        listed = set(legend.meanings.values()) - {VOID}
        if self.classes is None:
            found = self._histogram(fit.view).found
            shown = {legend.meanings.get(value) for value in found} & listed
            if found and 2 * len(shown) < len(listed):
                first = f"the {len(listed)} in {table.path}"
                raise ambiguous(f"The classes of {self.where}", first, f"the {len(shown)} in its masks", remedy)
        elif listed != set(range(len(listed))):
            raise ambiguous(self._what, str(fit), "the indices of the model's classes", remedy)

    def _check_agree(self, first: ValueMap, second: ValueMap) -> None:
        one, other = (_names_in(self._legend(fit)) for fit in (first, second))
        shared = self._histogram(first.view).found & one.keys() & other.keys()
        if any(one[value] != other[value] for value in shared):
            raise ambiguous(self._what, str(first), str(second), f"Say which with {FLAG}.")

    def _proven(self, remembered: ValueMap | None) -> ValueMap:
        """Return the fit that the masks alone prove, in the first view that has one."""
        errors = []
        for view in self._views():
            try:
                mapping = self._proof(self._histogram(view), view)
                if (fit := self._fit_in(view, mapping)) is None:
                    raise self._misfit(mapping, self._histogram(view))
            except InputError as error:
                errors.append(error)
                continue
            if remembered and self.classes is not None:
                self._check_agree(fit, remembered)
            return fit
        raise errors[0]

    def _proof(self, histogram: Histogram, view: View) -> ValueMap:
        first = int(self._reduces)
        classes = self.classes or numerals(self._count(histogram, view, first))
        names: Names = dict(enumerate(classes, first))
        if first:
            return ValueMap(names | {0: None, VOID: None}, "declared", "do_reduce_labels")
        if view == "index":
            return ValueMap(names, "declared", "the indices of their palette")
        return ValueMap(names, "proven", "they are black and white" if histogram.white else "they are class indices")

    def _count(self, histogram: Histogram, view: View, first: int) -> int:
        """Return a new model's number of classes, from masks that hold class indices or are black and white."""
        if histogram.white or histogram.blurred or max(histogram.main, default=0) >= COLOUR:
            return 2
        indices = histogram.main.keys() - {VOID}
        rare = {value for value in histogram.minor if value < min(VOID, 2 * max(indices, default=0) + 2)}
        indices |= {value for value in rare if value < 2 or histogram.minor[value] >= RARE_CLASS}
        count = max(indices, default=0) + 1
        if doubtful := [value for value in rare if value >= count]:
            what = f"The value {min(doubtful)}, of a few pixels in the masks of {self.where},"
            raise ambiguous(what, "a class", "stray", f"Name the classes with {FLAG}.")
        indices |= rare
        declared = view == "index" and self.stats.coloured_palette
        if indices and not declared and (first not in indices or 2 * len(indices) < count):
            values = sorted({*indices, *histogram.main})
            raise ambiguous(
                f"The values {listing(values, 6)} in the masks of {self.where}",
                f"{len(values)} classes",
                f"indices of {count} classes, some of which never occur",
                f"Say what each means, as in {FLAG} {_as_flag({value: f'NAME{value}' for value in values})}.",
            )
        return max(2, count - first, self._predicted_classes)

    @property
    def _predicted_classes(self) -> int:
        return max((index + 1 for index, colour in enumerate(OWN_COLOURS) if colour in self.stats.own), default=0)

    @property
    def _what(self) -> str:
        return f"The values in the masks of {self.where}"

    def _misfit(self, mapping: ValueMap, histogram: Histogram) -> InputError:
        """Return an error that names the first mask the mapping does not explain, and what its values could mean."""
        unknown = _unknown(_completed(mapping, histogram), histogram)
        value = unknown[0]
        mask = histogram.main.get(value) or histogram.blurred.get(value)
        holder = f"The mask {mask}" if mask else f"A mask of {self.where}"
        if value in histogram.blurred and not histogram.white:
            return InputError(
                f"{holder} has been through JPEG, and has patches of {as_text(value)}. If the masks' values lie far "
                f"apart, name them all with {FLAG}. JPEG cannot keep indices apart: save their originals as PNG."
            )
        if value >= COLOUR:
            return self._unknown_colour(holder, value, mapping)
        names = [name for name in mapping.names.values() if name is not None]
        values = sorted({*histogram.main, *unknown})
        if histogram.white and mapping.basis != FLAG and len(names) > 1:
            first = f"a class, as in 0={names[0]},{value}={names[-1]}"
            return ambiguous(f"{holder} is black and white, and {value}", first, "void", f"Say which with {FLAG}.")
        problem = f"{holder} has the unknown value {value}, beside {mapping}."
        if mapping.basis == FLAG:
            return InputError(f"{problem} Add it, as {value}=void if it is no class.")
        if unknown == [len(names)]:
            from_one = _as_flag({0: None} | dict(enumerate(names, 1)))
            second = f"from 0, with {value}=void or a class that is not listed"
            return ambiguous(f"{problem} Its classes", f"counted from 1 ({from_one})", second, f"Give {FLAG}.")
        if len(values) == len(names):
            in_order = _as_flag(dict(zip(values, names, strict=True)))
            return ambiguous(f"{problem} The values", in_order, "in another order", f"Say which with {FLAG}.")
        return InputError(f"{problem} Repair the mask, or say what each value means with {FLAG}.")

    def _unknown_colour(self, holder: str, value: int, mapping: ValueMap) -> InputError:
        colour = ",".join(map(str, unpacked(np.array(value)).tolist()))
        if mapping.has_colours:
            return InputError(
                f"{holder} has the colour {colour} ({as_text(value)}), which is not in {mapping.basis}. "
                "Add it, as void if it is no class."
            )
        remedy = f"Give --labels FILE with rows of name,R,G,B, or {FLAG} {as_text(value)}=NAME,..."
        if self.stats.renumbered:
            what = f"The palette of {self.stats.renumbered} differs from the others, so a class"
            return ambiguous(what, "an index", "a colour", remedy)
        return InputError(f"{holder} has colours, such as {colour}, and there is no table of them. {remedy}")

    def _legend(self, fit: ValueMap) -> Legend:
        names = [name for name in dict.fromkeys(fit.names.values()) if name is not None]
        classes = tuple(self.classes or (name for name in names if not _is_void(name)))
        if len(classes) > VOID:
            raise InputError(f"Segmentation takes at most {VOID} classes, not {len(classes)}.")
        if self._predicted_classes > len(classes):
            raise InputError(f"{self.where} has predicted masks of more classes than {fit.basis} names.")
        found = {name: row for name, row in _positions(names, classes, fit).items() if row != UNLABELLED}
        meanings = {value: found.get(name, VOID) for value, name in fit.names.items()}
        return Legend(classes, meanings, fit.view)


def _is_void(name: str) -> bool:
    return name.casefold().strip("_") in NO_CLASS


def _is_background(name: str | None) -> bool:
    return str(name).casefold().strip("_") in ("background", "bg")


def _completed(mapping: ValueMap, histogram: Histogram) -> Names:
    """Return the names with the usual conventions: 255 is void, or the second class in black and white masks."""
    names = {value: name for value, name in mapping.names.items() if value >= 0}
    white = histogram.white
    if mapping.by_colour or (white or VOID) in names or max(names, default=0) > len(names):
        return mapping.names
    if white is None:
        return mapping.names | {VOID: None} if VOID in histogram.found else mapping.names
    rare_indices = histogram.minor.keys() - {0, white}
    if mapping.basis == FLAG or (rare_indices and rare_indices <= names.keys()):
        return mapping.names
    if list(names) == [0] and not _is_background(names[0]):
        return {0: "background", white: names[0]}
    if list(names) == [0, 1] and names[1] is not None and not _is_background(names[1]):
        return {0: names[0], white: names[1]}
    return mapping.names


def _unknown(names: Names, histogram: Histogram) -> list[int]:
    """Return the values that `names` lacks and that are too frequent to be stray pixels."""
    needed = list(histogram.main)
    if histogram.white in histogram.minor:
        needed.append(histogram.white)
    if 0 not in histogram.found and len(names) in histogram.minor:
        needed.append(len(names))  # as when classes are counted from 1, and the last is rare
    unknown = [value for value in needed if value not in names]
    if blurred := list(histogram.blurred):
        found = nearest(np.array(blurred), list(names), RINGING).tolist()
        unknown += [value for value, position in zip(blurred, found, strict=True) if position == UNKNOWN]
    return list(dict.fromkeys(unknown))


def _positions(names: list[str], classes: Sequence[str], mapping: ValueMap) -> dict[str | None, int]:
    """Return each name's class index. Names match by order if the model's classes are numbers or were renamed."""
    real = [name for name in names if not _is_void(name) or positions([name], classes, mapping.basis, strict=False)]
    found = positions(real, classes, mapping.basis, strict=False)
    if len(found) == len(real):
        return found
    if not found and all(name.isdecimal() and int(name) < len(classes) for name in real):
        return {name: int(name) for name in real}
    if mapping.basis == MODEL or tuple(classes) == numerals(len(classes)):
        rows = names if len(names) == len(classes) else real
        are_indices = [value for value, name in mapping.names.items() if name in rows] == list(range(len(rows)))
        if len(rows) == len(classes) or (len(rows) < len(classes) and are_indices):
            return {name: row for row, name in enumerate(rows)}
    return positions(real, classes, mapping.basis)  # raises an error that names the classes the model lacks


def _names_in(legend: Legend) -> Names:
    meanings = sorted(legend.meanings.items(), key=lambda entry: entry[1])
    return {value: None if meaning == VOID else legend.classes[meaning] for value, meaning in meanings}


def _as_flag(names: Names) -> str:
    entries = [f"{as_text(value)}={name or 'void'}" for value, name in names.items()]
    return ",".join(entries if len(entries) <= 5 else [*entries[:3], "...", entries[-1]])

"""Which columns of a CSV file are features, and which is the label."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

from psgd.errors import InputError, unknown
from psgd.problems.data.csv_rows import Sheet
from psgd.problems.data.files import line_error
from psgd.problems.data.table import to_name

_LABEL_NAMES = ("label", "labels", "target", "class", "y")
_INDEX_NAME = re.compile(r"|unnamed: \d+(\.\d+)?|index|id")


class Columns(NamedTuple):
    features: list[int]
    label: int
    names: list[str] | None

    def describe(self, place: int) -> str:
        return f"column {self.names[place]!r}" if self.names else f"column {place + 1}"


def choose_columns(path: Path, sheet: Sheet, target: str | None) -> Columns:
    names, places = _names_and_places(sheet)
    if target is not None:
        label = _find_target(path, names, sheet.width, target)
    else:
        label = _default_label(path, names) if names else sheet.width - 1
    features = [place for place in places if place != label]
    if not features:
        raise InputError(f"{path} needs a column of features beside its labels")
    return Columns(features, label, names)


def match_columns(path: Path, sheet: Sheet, training: Columns) -> Columns:
    """The training file's columns in a test file: by name if both have a header, and otherwise by place."""
    names, places = _names_and_places(sheet)
    wanted = [*training.features, training.label]
    if sheet.header and names and training.names and names != training.names:
        by_name = _places_by_name(names)
        training_by_name = _places_by_name(training.names)
        found = []
        for name in (training.names[place] for place in wanted):
            if len(by_name.get(name, [])) != 1 or len(training_by_name[name]) != 1:
                fault = f"the name {name!r} is used twice" if name in by_name else f"there is no column {name!r}"
                raise line_error(path, sheet.header.line, f"{fault}, so the training file does not line up")
            found.append(by_name[name][0])
    elif sheet.width == len(training.names or wanted) and (names is None) == (training.names is None):
        found = wanted
    elif len(places) == len(wanted):
        by_place = dict(zip(sorted(wanted), places, strict=True))
        found = [by_place[place] for place in wanted]
    else:
        raise InputError(
            f"{path} has {len(places)} columns, but the training file has {len(wanted)}; "
            "give both a header to line them up by name"
        )
    return Columns(found[:-1], found[-1], names)


def _names_and_places(sheet: Sheet) -> tuple[list[str] | None, list[int]]:
    """The places leave out the row numbers that pandas and databases write first."""
    if sheet.header is None:
        return None, list(range(sheet.width))
    names = [to_name(cell) for cell in sheet.header.cells]
    first = next((place for place, name in enumerate(names) if not _INDEX_NAME.fullmatch(name)), len(names))
    return names, list(range(first, len(names)))


def _places_by_name(names: list[str]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        places.setdefault(name, []).append(place)
    return places


def _default_label(path: Path, names: list[str]) -> int:
    last = len(names) - 1
    candidates = [place for place, name in enumerate(names) if name in _LABEL_NAMES]
    if ("x", "y") in itertools.pairwise(names):  # then y may be a coordinate
        y = names.index("y")
        candidates = [place for place in candidates if place != y] or sorted({y, last})
    elif last in candidates:
        return last
    if len(candidates) > 1:
        rivals = " or ".join(repr(names[place]) for place in candidates)
        raise InputError(f"{path}: the label could be {rivals}; say which with --target")
    return candidates[0] if candidates else last


def _find_target(path: Path, names: list[str] | None, width: int, target: str) -> int:
    places = _places_by_name(names or []).get(to_name(target), [])
    if len(places) > 1:
        raise InputError(f"{path} has {len(places)} columns named {target!r}; give --target as a number")
    if places:
        return places[0]
    if target.isdecimal() and 1 <= int(target) <= width:
        return int(target) - 1
    if names and not target.isdecimal():
        raise unknown(f"column of {path}:", to_name(target), names)
    raise InputError(f"--target must be a column's number from 1 to {width} for {path}, not {target!r}")

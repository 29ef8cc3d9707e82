"""Which columns of a CSV file are features, and which is the label. A name can raise a doubt, but settles none."""

import re
from typing import Any, NamedTuple

from psgd.errors import InputError, unknown
from psgd.problems.data.csv_rows import Sheet, is_word
from psgd.problems.data.files import line_error
from psgd.problems.data.table import to_name, to_number

_LABEL_NAMES = ("label", "labels", "target", "class")
_UNNAMED = re.compile(r"|unnamed: \d+(\.\d+)?")


class Columns(NamedTuple):
    features: list[int]
    label: int
    names: list[str] | None


def choose_columns(sheet: Sheet, first_rows: Any, target: str | None) -> Columns:
    label = _last_column(sheet) if target is None else _find_target(sheet, target)
    features = [place for place in _places(sheet, first_rows) if place != label]
    if not features:
        raise InputError(f"{sheet.path} needs a column of features beside its labels")
    return Columns(features, label, sheet.names)


def match_columns(sheet: Sheet, first_rows: Any, training: Columns) -> Columns:
    """The training file's columns in a test file: by name if both have a header, and otherwise by place."""
    names, found = sheet.names, [*training.features, training.label]
    if names and training.names:
        if names != training.names:
            for name in (wanted := [training.names[place] for place in found]):
                if names.count(name) != 1 or training.names.count(name) != 1:
                    fault = f"the name {name!r} is used twice" if name in names else f"there is no column {name!r}"
                    raise line_error(sheet.path, sheet.header_line, f"{fault}, so the training file does not line up")
            found = list(map(names.index, wanted))
        return Columns(found[:-1], found[-1], names)
    places, advice = _places(sheet, first_rows), "give both a header to line them up by name"
    if len(places) != len(found):
        raise InputError(f"{sheet.path} has {len(places)} columns, but the training file has {len(found)}; {advice}")
    if sheet.ends_empty and len(training.names or ()) > sheet.width:
        raise InputError(f"{sheet.path} could have the training file's row identifiers and no labels; {advice}")
    by_place = dict(zip(sorted(found), places, strict=True))
    return Columns([by_place[place] for place in training.features], by_place[training.label], names)


def _places(sheet: Sheet, first_rows: Any) -> range:
    """All columns but the row identifiers that pandas, R and databases write first."""
    start = 0
    while sheet.names and start < sheet.width and _identifies_rows(sheet.names[start], first_rows[start]):
        start += 1
    return range(start, sheet.width)


def _identifies_rows(name: str, cells: Any) -> bool:
    """Values alone cannot show it, because days and years count the rows too."""
    unnamed = _UNNAMED.fullmatch(name)
    if not unnamed and name not in ("id", "index", "#"):
        return False
    texts = [str(cell).strip() for cell in cells]
    if not any(texts) or sum(map(is_word, texts)) > len(texts) / 2:  # some hashes read as numbers
        return True
    whole = all(number is not None and number.is_integer() for number in map(to_number, texts))
    return whole and bool(unnamed or cells.is_unique)  # pandas.concat repeats an index


def _last_column(sheet: Sheet) -> int:
    if sheet.ends_empty:
        raise InputError(
            f"{sheet.path}: the rows end with an empty field, so the labels could be missing; "
            f"give --target {sheet.width} if that column holds them"
        )
    *others, last = sheet.names or [""]
    # Before a column such as `label`, a `y` is an ordinary coordinate.
    if rivals := [name for name in others if name in _LABEL_NAMES or (name == "y" and last not in _LABEL_NAMES)]:
        choices = " or ".join(map(repr, [*rivals, last]))
        raise InputError(f"{sheet.path}: the label could be {choices}; say which with --target")
    return sheet.width - 1


def _find_target(sheet: Sheet, target: str) -> int:
    names, name = sheet.names or [], to_name(target)
    if names.count(name) > 1:
        raise InputError(f"{sheet.path} has {names.count(name)} columns named {target!r}; give --target as a number")
    if name in names:
        return names.index(name)
    if target.isdecimal() and 1 <= int(target) <= sheet.width:
        return int(target) - 1
    if names and not target.isdecimal():
        raise unknown(f"column of {sheet.path}:", name, names)
    raise InputError(f"--target must be a column's number from 1 to {sheet.width} for {sheet.path}, not {target!r}")

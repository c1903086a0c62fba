"""`nuisance edit` lines, which act on the rows read so far."""

import math
import re
from collections.abc import Callable, Iterable

from jaxlimits.formats.datacard.card import (
    ROW_TYPES,
    SHAPE_TYPES,
    Card,
    Column,
    Effect,
    Line,
    Row,
    nuisance_name,
)


def apply(card: Card, line: Line) -> None:
    verb = line.words[2] if len(line.words) > 2 else ""
    if verb not in _EDITS:
        raise line.error(f"unknown edit {verb!r:.40}; supported: {', '.join(_EDITS)}")
    edit, least, most, form = _EDITS[verb]
    line.expect(3 + least, 3 + most, f"nuisance edit {verb} {form}")
    edit(card, line, *line.words[3:])


def matching(line: Line, pattern: str, names: Iterable[str]) -> set[str]:
    """The names that `*` or a whole-string regular expression selects."""
    try:
        expression = re.compile(".*" if pattern == "*" else pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise line.error(f"{pattern!r:.40} is not a regular expression: {error}") from None
    return {name for name in names if expression.fullmatch(name)}


def optional(line: Line, option: str) -> bool:
    if option not in ("", "ifexists"):
        raise line.error(f"unknown option {option!r:.40}; expected ifexists")
    return bool(option)


def _columns(card: Card, line: Line, process: str, channel: str) -> list[Column]:
    processes = matching(line, process, {column.process for column in card.rates})
    channels = matching(line, channel.replace("+", r"\+"), card.observed)
    return [c for c in card.rates if c.process in processes and c.channel in channels]


def _entries(
    card: Card, line: Line, process: str, channel: str, name: str, option: str = ""
) -> list[tuple[Row, Column]]:
    names = matching(line, name, (row.name for row in card.rows)) | {nuisance_name(name)}
    columns = _columns(card, line, process, channel)
    found = [(r, c) for r in card.rows if r.name in names for c in columns if c in r.effects]
    if not optional(line, option) and not found:
        raise line.error(f"no entry of {name!r} matches process {process!r}, channel {channel!r}")
    return found


def _row(card: Card, line: Line, name: str, kind: str, arguments: list[float]) -> Row:
    """The row of this name, which is made if there is none."""
    name = nuisance_name(name)
    for row in card.rows:
        if row.name == name:
            if row.kind != kind:
                raise line.error(
                    f"{name!r} is a {row.kind} in line {row.line.number}, not a {kind}"
                )
            return row
    card.rows.append(Row(name, kind, arguments, {}, line))
    return card.rows[-1]


def _in_quadrature(line: Line, kind: str, first: Effect, second: Effect) -> Effect:
    if kind != "lnN":
        raise line.error(f"only lnN entries can be added in quadrature, not {kind}")

    def add(a: float, b: float) -> float:
        logs = math.log(a), math.log(b)
        if logs[0] * logs[1] < 0:
            raise line.error(f"{a:g} and {b:g} go in opposite directions and cannot be added")
        return math.exp(math.copysign(math.hypot(*logs), sum(logs)))

    if isinstance(first, float) and isinstance(second, float):
        return add(first, second)
    a, b = (e if isinstance(e, tuple) else (1 / e, e) for e in (first, second))
    return add(a[0], b[0]), add(a[1], b[1])


def _put(line: Line, row: Row, column: Column, effect: Effect | None, option: str = "") -> None:
    if column in row.effects and option == "addq" and effect is not None:
        effect = _in_quadrature(line, row.kind, row.effects[column], effect)
    elif column in row.effects and not option:
        raise line.error(f"{row.name!r} already has an entry for {column}")
    if effect is not None:
        row.effects[column] = effect
    elif option == "overwrite":
        row.effects.pop(column, None)


def _add(
    card: Card,
    line: Line,
    process: str,
    channel: str,
    name: str,
    kind: str,
    value: str,
    option: str = "",
) -> None:
    if ROW_TYPES.get(kind) != 0:
        raise line.error(f"a nuisance of type {kind!r:.40} cannot be added by an edit")
    if option not in ("", "addq", "overwrite"):
        raise line.error(f"unknown option {option!r:.40}; expected addq or overwrite")
    columns = _columns(card, line, process, channel)
    if not columns:
        raise line.error(f"no column matches process {process!r}, channel {channel!r}")
    row = _row(card, line, name, kind, [])
    for column in columns:
        _put(line, row, column, line.effect_from(value, kind), option)


def _drop(card: Card, line: Line, process: str, channel: str, name: str, option: str = "") -> None:
    for row, column in _entries(card, line, process, channel, name, option):
        del row.effects[column]


def _rename(card: Card, line: Line, *words: str) -> None:
    if len(words) > 3:
        process, channel, old, new, option = (*words, "")[:5]
    else:
        process, channel, old, new, option = ("*", "*", *words, "")[:5]
        kinds = {
            d.words[1] for d in card.directives if card.renamed.get(d.words[0], d.words[0]) == old
        }
        if "flatParam" in kinds:
            raise line.error(f"the flatParam {old!r} cannot be renamed")
        card.renamed = {k: new if v == old else v for k, v in card.renamed.items()} | {old: new}
        if kinds & {"param", "rateParam", "extArg"}:
            option = "ifexists"
    for row, column in _entries(card, line, process, channel, old, option):
        if row.kind in ("gmN", "trG"):
            raise line.error(f"{row.name!r} is a {row.kind}, which cannot be renamed")
        target = _row(card, line, new, row.kind, row.arguments)
        _put(line, target, column, row.effects.pop(column), "addq" if row.kind == "lnN" else "")
        target.templates[column] = row.templates.get(column, row.name)


def _change_type(card: Card, line: Line, name: str, kind: str) -> None:
    names = matching(line, name, (row.name for row in card.rows)) | {nuisance_name(name)}
    rows = [row for row in card.rows if row.name in names]
    if not rows:
        raise line.error(f"there is no nuisance {name!r}")
    logarithmic, linear = ("lnN", "lnU"), ("trG", "unif")
    for row in rows:
        if {row.kind, kind} <= {*logarithmic, *linear}:
            if (row.kind in linear) != (kind in linear):
                if any(isinstance(effect, tuple) for effect in row.effects.values()):
                    raise line.error(f"{row.name!r} is asymmetric and cannot become a {kind}")
                convert = math.log if kind in linear else lambda v: math.exp(min(v, 200))
                row.effects = {c: convert(e) for c, e in row.effects.items()}  # type: ignore[arg-type]
            row.arguments = (row.arguments or [-1.0, 1.0]) if kind == "unif" else []
        elif not {row.kind, kind} <= set(SHAPE_TYPES):
            raise line.error(f"a {row.kind} cannot be changed to {kind!r:.40}")
        row.kind = kind


def _merge(card: Card, line: Line, process: str, channel: str, kept: str, merged: str) -> None:
    for row, column in _entries(card, line, process, channel, merged):
        _put(
            line,
            _row(card, line, kept, row.kind, row.arguments),
            column,
            row.effects.pop(column),
            "addq",
        )


def _split(card: Card, line: Line, process: str, channel: str, old: str, *parts: str) -> None:
    for row, column in _entries(card, line, process, channel, old):
        del row.effects[column]
        for name, value in zip(parts[:2], parts[2:], strict=True):
            target = _row(card, line, name, row.kind, row.arguments)
            _put(line, target, column, line.effect_from(value, row.kind))
            target.templates[column] = row.templates.get(column, row.name)


def _freeze(card: Card, line: Line, name: str, option: str = "") -> None:
    optional(line, option)
    card.frozen.append(line)


def _flip(card: Card, line: Line, process: str, channel: str, name: str, *options: str) -> None:
    ways = {way for option in options for way in option.split(",")}
    if not ways <= {"p2n", "n2p"}:
        raise line.error("the direction of a flip must be p2n or n2p")
    for row, column in _entries(card, line, process, channel, name):
        if row.kind != "lnN":
            raise line.error(f"only lnN entries can be flipped, not {row.kind}")
        effect = row.effects[column]
        rises = effect[1] > effect[0] if isinstance(effect, tuple) else effect > 1
        if ("p2n" if rises else "n2p") in ways:
            flipped = (1 / effect[0], 1 / effect[1]) if isinstance(effect, tuple) else 1 / effect
            row.effects[column] = flipped


_EDITS: dict[str, tuple[Callable[..., None], int, int, str]] = {
    "add": (_add, 5, 6, "PROCESS CHANNEL NAME TYPE VALUE [addq|overwrite]"),
    "drop": (_drop, 3, 4, "PROCESS CHANNEL NAME [ifexists]"),
    "rename": (_rename, 2, 5, "[PROCESS CHANNEL] OLD NEW [ifexists]"),
    "changepdf": (_change_type, 2, 2, "NAME TYPE"),
    "merge": (_merge, 4, 4, "PROCESS CHANNEL NAME1 NAME2"),
    "split": (_split, 7, 7, "PROCESS CHANNEL OLD NEW1 NEW2 VALUE1 VALUE2"),
    "freeze": (_freeze, 1, 2, "NAME [ifexists]"),
    "flip": (_flip, 4, 5, "PROCESS CHANNEL NAME p2n|n2p"),
}

"""The text of a datacard."""

import re
from collections import defaultdict

from jaxlimits.errors import JaxlimitsError
from jaxlimits.formats.datacard import edits
from jaxlimits.formats.datacard.card import ROW_TYPES, Card, Column, Line, Row, nuisance_name
from jaxlimits.formats.files import Source
from jaxlimits.model.model import refuse_size

_DIRECTIVES = ("param", "rateParam", "extArg", "flatParam", "group", "autoMCStats")
_HEADER = ("imax", "jmax", "kmax", "bin", "observation", "process", "shapes", "rate")


def parse(source: Source) -> Card:
    lines = []
    for number, text in enumerate(re.split(r"\r\n|\r|\n", source.text), 1):
        words = text.partition("#")[0].split()
        if words and not words[0].startswith("--") and words[0].strip("-=_"):
            lines.append(Line(source.path, number, words))
    end = next((i for i, line in enumerate(lines) if line.words[0] == "rate"), None)
    if end is None:
        raise JaxlimitsError(
            f"{source.path}: neither a JSON workspace nor a datacard: it has no `rate` line"
        )
    header: dict[str, list[Line]] = defaultdict(list)
    for line in lines[: end + 1]:
        key = "observation" if line.words[0] == "Observation" else line.words[0]
        if key in _HEADER:
            header[key].append(line)
        elif (
            len(line.words) > 2
            and line.words[1] in (*ROW_TYPES, *_DIRECTIVES)
            and _is_entry(line.words[-1])
        ):
            raise line.error(f"this {line.words[1]} line must come after the `rate` line")
        elif key.lower() in ("observation", "observations", "observed") and _is_entry(
            line.words[-1]
        ):
            raise line.error(f"write `observation`, not {key!r}")
    card = _read_header(header)
    counted, edited = 0, False
    for line in lines[end + 1 :]:
        kind = line.words[1] if len(line.words) > 1 else ""
        if line.words[:2] == ["nuisance", "edit"]:
            edits.apply(card, line)
            edited = True
        elif kind in ROW_TYPES:
            card.rows.append(_read_row(card, line))
        elif kind in _DIRECTIVES:
            card.directives.append(line)
        else:
            raise line.error(_unsupported(line, kind))
        counted += kind in ROW_TYPES or kind == "param"
    processes = {column.process for column in card.rates}
    _check_count(header["imax"], len(card.observed), "channels")
    _check_count(header["jmax"], len(processes) - 1, "processes less one")
    _check_count([] if edited else header["kmax"], counted, "nuisance rows")
    return card


def _is_entry(word: str) -> bool:
    return re.fullmatch(r"[-+\d./eE\[\],]+", word) is not None


def _unsupported(line: Line, kind: str) -> str:
    if line.words[0] in _HEADER:
        return f"a `{line.words[0]}` line must come before the `rate` line, which ends the header"
    if kind == "discrete":
        return "discrete parameters are not supported"
    known = ", ".join([*ROW_TYPES, *_DIRECTIVES])
    return f"the nuisance type {kind!r:.40} is not supported; supported: {known}"


def _check_count(lines: list[Line], found: int, what: str) -> None:
    for line in lines:
        line.expect(2, float("inf"), f"{line.words[0]} NUMBER")
        if line.words[1] != "*" and line.number_from(line.words[1], "a number or *") != found:
            raise line.error(f"{line.words[0]} is {line.words[1]}, but there are {found} {what}")


def _read_header(header: dict[str, list[Line]]) -> Card:
    rate = header["rate"][0]
    for key, counts in (("bin", (1, 2)), ("process", (2,)), ("observation", (0, 1))):
        if len(header[key]) not in counts:
            allowed = " or ".join(map(str, counts))
            culprit = header[key][-1] if header[key] else rate
            raise culprit.error(
                f"expected {allowed} `{key}` lines before `rate`, found {len(header[key])}"
            )
    names, numbers = header["process"]
    if not _integers(numbers):
        names, numbers = numbers, names
    if not _integers(numbers):
        raise names.error("one of the two `process` lines must hold an integer for each column")
    bins = header["bin"][-1]
    for line in (names, numbers, rate):
        if len(line.words) != len(bins.words):
            raise line.error(
                f"{len(line.words) - 1} columns, but `bin` in line {bins.number} has "
                f"{len(bins.words) - 1}"
            )
    refuse_size(len(set(bins.words[1:])), len(bins.words) - 1)
    rates: dict[Column, float] = {}
    is_signal: dict[str, bool] = {}
    for channel, process, number, word in zip(
        *(line.words[1:] for line in (bins, names, numbers, rate)), strict=True
    ):
        column = Column(channel, process)
        if column in rates:
            raise names.error(f"{column} has two columns")
        if is_signal.setdefault(process, int(number) <= 0) != (int(number) <= 0):
            raise numbers.error(f"process {process!r} is both signal (≤ 0) and background (> 0)")
        rates[column] = rate.number_from(word, f"a rate for {column}")
        if rates[column] < 0 and rates[column] != -1:
            raise rate.error(f"{column} has the negative rate {word}")
    signals = {process for process, signal in is_signal.items() if signal}
    if not signals:
        raise numbers.error("there is no signal: no process has a number ≤ 0")
    observation = header["observation"][0] if header["observation"] else rate
    observed = _read_observed(header, list(dict.fromkeys(bins.words[1:])))
    return Card(
        rate.path, observed, observation, rates, rate, signals, _read_shapes(header["shapes"])
    )


def _integers(line: Line) -> bool:
    return all(re.fullmatch(r"[-+]?[0-9]{1,9}", word) for word in line.words[1:])


def _read_observed(header: dict[str, list[Line]], channels: list[str]) -> dict[str, float]:
    if len(header["bin"]) == 2:
        named = header["bin"][0]
        if sorted(named.words[1:]) != sorted(channels):
            odd = sorted(set(named.words[1:]) ^ set(channels)) or ["a repeated name"]
            raise named.error(f"the two `bin` lines list different channels: {', '.join(odd[:5])}")
        channels = named.words[1:]
    if not header["observation"]:
        return dict.fromkeys(channels, -1.0)
    line = header["observation"][0]
    if len(line.words) - 1 != len(channels):
        raise line.error(f"{len(line.words) - 1} observations for {len(channels)} channels")
    counts = [line.number_from(word, "an observed count") for word in line.words[1:]]
    for channel, count in zip(channels, counts, strict=True):
        if count < 0 and count != -1:
            raise line.error(f"channel {channel!r} has {count:g} observed events")
    return dict(zip(channels, counts, strict=True))


def _read_shapes(lines: list[Line]) -> dict[Column, Line]:
    shapes: dict[Column, Line] = {}
    for line in lines:
        least = 4 if line.words[3:4] == ["FAKE"] else 5
        line.expect(least, 6, "shapes PROCESS CHANNEL FILE HISTOGRAM [SYSTEMATIC_HISTOGRAM]")
        first = shapes.setdefault(Column(line.words[2], line.words[1]), line)
        if first is not line:
            raise line.error(f"line {first.number} already gives these shapes")
    return shapes


def _read_row(card: Card, line: Line) -> Row:
    name, kind = nuisance_name(line.words[0]), line.words[1]
    start = 2 + ROW_TYPES[kind]
    entries, extra = line.words[start:][: len(card.rates)], line.words[start + len(card.rates) :]
    if len(entries) < len(card.rates):
        raise line.error(f"{name!r} has {len(entries)} entries for {len(card.rates)} columns")
    if extra and _is_entry(extra[0]):
        card.notes.append(f"{line.place}: entries after the last column are ignored, as in Combine")
    effects = {}
    for column, word in zip(card.rates, entries, strict=True):
        try:
            if word != "-" and (effect := line.effect_from(word, kind)) is not None:
                effects[column] = effect
        except JaxlimitsError as error:
            raise JaxlimitsError(f"{error} ({name!r}, {column})") from None
    return Row(name, kind, [line.number_from(word) for word in line.words[2:start]], effects, line)

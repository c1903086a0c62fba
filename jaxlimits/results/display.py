"""Tables for terminals, notebooks and spreadsheets. Users' names stay text in all three."""

import csv
import html
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that a name cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def escaped(text: str) -> str:
    """HTML for some text. A dollar or backslash in its own element cannot open a formula."""
    safe = html.escape(printable(text)).replace("\n", "<br>")
    return safe.replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()

    def text(self) -> str:
        rows = [[printable(cell) for cell in row] for row in [self.header, *self.rows] if row]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([printable(self.title), *lines])

    def html(self) -> str:
        def line(cells: Sequence[str], tag: str) -> str:
            inner = "".join(f'<{tag} style="text-align:left">{escaped(c)}</{tag}>' for c in cells)
            return f"<tr>{inner}</tr>" if cells else ""

        body = line(self.header, "th") + "".join(line(row, "td") for row in self.rows)
        return f"<p><b>{escaped(self.title)}</b></p><table>{body}</table>"


def with_error(value: float | None, error: float | None, signed: bool = False) -> str:
    """A value rounded to two digits of its error, and to at most seven of its own."""
    if value is None or error is None or not math.isfinite(value + error):
        return "–"
    sign = "+" if signed else ""
    if error <= 1e-6 * abs(value):
        return f"{value:{sign}.7g}"
    digits = 1 - math.floor(math.log10(error))
    exponent = math.floor(math.log10(max(abs(value), error)))
    if -5 <= exponent < 7:
        places = max(digits, 0)
        return f"{round(value, digits):{sign}.{places}f} ± {round(error, digits):.{places}f}"
    places, unit = digits + exponent, 10.0**exponent
    return f"({value / unit:{sign}.{places}f} ± {error / unit:.{places}f})e{exponent}"


def percent(fraction: float) -> str:
    return f"{100 * fraction:.9g} %"


def as_csv(records: Iterable[Mapping[str, Any]]) -> str:
    """CSV in which text that a spreadsheet would run or convert gains a leading apostrophe."""

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        value = printable(value)
        return f"'{value}" if value and not (value[0].isalpha() or value[0] in "_(") else value

    records = list(records)
    columns = list(dict.fromkeys(key for record in records for key in record))
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(map(cell, columns))
    writer.writerows([cell(record.get(column)) for column in columns] for record in records)
    return output.getvalue()

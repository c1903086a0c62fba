"""Finding and reading the TH1 histograms that a card's `shapes` lines point to."""

import contextlib
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.formats.datacard.card import Card, Column, Line
from jaxlimits.numerics.arrays import Array


class Histogram(NamedTuple):
    contents: Array
    errors: Array
    name: str


class MissingHistogram(JaxlimitsError):
    """`shape?` falls back to lnN on this error, and on no other."""


class Templates(contextlib.ExitStack):
    """The open ROOT files of one card."""

    def __init__(self, card: Card, mass: float | None, keywords: Mapping[str, str]) -> None:
        super().__init__()
        self.card = card
        self.keywords = {key: str(value) for key, value in keywords.items()}
        if mass is not None:
            self.keywords["MASS"] = str(float(mass)).removesuffix(".0")
        self.files: dict[str, Any] = {}
        self.cycles: dict[str, dict[str, list[str]]] = {}
        self.digests: dict[str, str] = {}

    def line_for(self, column: Column) -> Line | None:
        """The `shapes` line that applies, or None in a counting channel."""
        if not self.card.shapes:
            return None
        channel, process = column
        for key in ((channel, process), (channel, "*"), ("*", process), ("*", "*")):
            if line := self.card.shapes.get(Column(*key)):
                return None if line.words[3] == "FAKE" else line
        raise self.card.rate_line.error(f"no `shapes` line applies to {column}")

    def read(self, column: Column, variation: str = "") -> Histogram:
        """The nominal histogram, or the one for a variation such as "jesUp"."""
        line = self.line_for(column)
        assert line is not None
        if variation and len(line.words) < 6:
            raise MissingHistogram(
                f"{line.place}: no pattern for systematics, needed for {variation!r}"
            )
        words = {"PROCESS": column.process, "CHANNEL": column.channel, "SYSTEMATIC": variation}
        file, name = (
            self._expand(line, line.words[i], self.keywords | words)
            for i in (3, 5 if variation else 4)
        )
        if ":" in name:
            raise line.error(f"{name} is in a RooWorkspace; only TH1 histograms are supported")
        directory = self._open(line, file)
        try:
            histogram = directory[self._key(file, name)]
            if histogram.classname.startswith("TH1"):
                # Combine stores templates in single precision.
                contents = histogram.values().astype(np.float32).astype(float)
                errors = np.sqrt(np.abs(histogram.variances())).astype(float)
        except KeyError:
            raise MissingHistogram(
                f"{line.place}: {file} has no histogram {name!r} for {column}"
            ) from None
        except Exception as error:  # a damaged file can fail anywhere inside uproot
            raise line.error(
                f"{name!r} in {file} cannot be read as a histogram: {error!s:.100}"
            ) from None
        if not histogram.classname.startswith("TH1"):
            raise line.error(
                f"{name!r} in {file} is a {histogram.classname}; only TH1 is supported"
            )
        if not np.isfinite(contents + errors).all():
            raise line.error(f"{name!r} in {file} holds a NaN or an infinity")
        return Histogram(contents, errors, f"{name!r} in {file}")

    def _key(self, file: str, name: str) -> str:
        """Combine reads the cycle listed first, which in files from uproot is the oldest."""
        cycles = self.cycles.get(file, {}).get(name.strip("/"), [name])
        newest = max(cycles, key=lambda key: (len(key), key))
        note = (
            f"{file} holds several cycles of some histograms; as in Combine, the first listed "
            "is read"
        )
        if cycles[0] != newest and note not in self.card.notes:
            self.card.notes.append(note)
        return cycles[0]

    def _expand(self, line: Line, pattern: str, words: Mapping[str, str]) -> str:
        known = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))

        def replace(match: re.Match[str]) -> str:
            if match[1] is None:
                advice = (
                    "give --mass" if match[0].startswith("$MASS") else "give --keyword NAME=VALUE"
                )
                raise line.error(f"{match[0]} has no value; {advice}")
            return words[match[1]]

        return re.sub(rf"\$(?:({known})|[A-Za-z]+)", replace, pattern)

    def _open(self, line: Line, file: str) -> Any:
        if file in self.files:
            return self.files[file]
        if Path(file).suffix in (".csv", ".json", ".parquet", ".pkl", ".xlsx", ".h5", ".html"):
            raise line.error(f"{file} is a table; only TH1 histograms in ROOT files are supported")
        import uproot

        try:
            # Beside the card, or in the working folder. A handle keeps uproot from fetching URLs.
            beside = self.card.path.parent / file
            path = beside if beside.is_file() or not Path(file).is_file() else Path(file)
            handle = self.enter_context(path.open("rb"))
            self.digests[file] = hashlib.file_digest(handle, "sha256").hexdigest()
            self.files[file] = uproot.open(handle)
            for key in self.files[file].keys():  # noqa: SIM118
                self.cycles.setdefault(file, {}).setdefault(key.rpartition(";")[0], []).append(key)
        except FileNotFoundError:
            raise line.error(f"the file {file} is not in {self.card.path.parent}") from None
        except Exception as error:
            raise line.error(f"{file} is not a readable ROOT file: {error!s:.100}") from None
        return self.files[file]

"""Reading an input file, once, for every format."""

import gzip
import hashlib
import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxlimits.errors import JaxlimitsError

MAX_BYTES = 256 * 2**20

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    path: Path
    text: str
    digest: str

    def json(self) -> Any:
        try:
            return json.loads(self.text)
        except json.JSONDecodeError as error:
            place = f"{self.path}, line {error.lineno}, column {error.colno}"
            raise JaxlimitsError(f"{place}: not valid JSON ({error.msg})") from None
        except RecursionError:
            raise JaxlimitsError(f"{self.path}: the JSON is nested too deeply") from None
        except ValueError as error:
            raise JaxlimitsError(f"{self.path}: not valid JSON ({error})") from None


def read(path: PathLike) -> Source:
    """A UTF-8 text file, decompressed if its name ends in .gz."""
    if not isinstance(path, str | os.PathLike):
        raise JaxlimitsError(f"expected the path of a file, not {path!r:.60}")
    path = Path(path).expanduser()
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise JaxlimitsError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB")
        text = content.decode("utf-8-sig")
    except (OSError, EOFError, zlib.error) as error:
        raise JaxlimitsError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise JaxlimitsError(
            f"{path}, line {line}: not UTF-8 text; save it as UTF-8, or name it .gz if compressed"
        ) from None
    if not text.strip():
        raise JaxlimitsError(f"{path}: the file is empty")
    return Source(path, text, hashlib.sha256(content).hexdigest())

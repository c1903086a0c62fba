"""Reading back what `Result.save` wrote."""

from jaxlimits.formats import files
from jaxlimits.report import plot  # noqa: F401  (it imports, and so registers, every kind of result)
from jaxlimits.results.base import Result, from_dict


def load_result(path: files.PathLike) -> Result:
    """A limit, scan or any other result from its JSON file."""
    return from_dict(files.read(path).json(), str(path))

"""Writing a file so that a failure or an interrupt leaves the old one as it was."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path

from jaxlimits.errors import JaxlimitsError


def check_writable(path: str | os.PathLike[str]) -> None:
    """Fail before a long run rather than after it."""
    target = Path(path).expanduser().resolve()
    if target.is_dir() or not target.parent.is_dir():
        cause = "it is a folder" if target.is_dir() else "its folder does not exist"
        raise JaxlimitsError(f"cannot write {path}: {cause}")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise JaxlimitsError(f"cannot write {path}: permission denied")


def write(path: str | os.PathLike[str], content: str | bytes) -> None:
    check_writable(path)
    given = Path(path).expanduser()
    data = content.encode() if isinstance(content, str) else content
    target = given.resolve()
    temporary = target.with_name(f".{secrets.token_hex(6)}.jaxlimits.tmp")
    try:
        if given.exists() and not given.is_file():
            given.write_bytes(data)  # a pipe or a device must not be replaced
            return
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise JaxlimitsError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()

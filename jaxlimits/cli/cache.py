"""A private cache of compiled programs, so that a second run starts quickly."""

import hashlib
import os
import platform
from pathlib import Path

MAX_BYTES = 2**30


def _processor() -> str:
    """A name for this kind of CPU: code compiled for another one could crash here."""
    features = platform.processor()
    if (info := Path("/proc/cpuinfo")).exists():
        lines = info.read_text().splitlines()
        features = next(
            (line for line in lines if line.startswith(("flags", "Features"))), features
        )
    return f"{platform.machine()}-{hashlib.sha256(features.encode()).hexdigest()[:12]}"


def directory() -> Path | None:
    """Whoever can write to the cache can run code as the user, so a shared one is not used."""
    try:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxlimits"
        root.mkdir(0o700, parents=True, exist_ok=True)
        status = root.stat()
        if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            return None
        folder = root / _processor()
        folder.mkdir(0o700, exist_ok=True)
        _trim(folder)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def _trim(folder: Path) -> None:
    size = 0
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime):
        size += entry.stat().st_size
        if size > MAX_BYTES:
            Path(entry.path).unlink(missing_ok=True)


def enable() -> None:
    import warnings

    import jax

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        if not (folder := directory()):
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    # A full disk or a torn entry only costs a compilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")

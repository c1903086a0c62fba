"""What surrounds every command: the cache, the progress bar, and where the result goes."""

import contextlib
import sys
import time
from pathlib import Path
from typing import Any

import click

from jaxlimits.cli import cache
from jaxlimits.errors import JaxlimitsError, optional_module

_QUIET_SECONDS = 2.0


class Session(contextlib.ExitStack):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self.options, self.started = options, time.monotonic()
        self.bar: Any = None
        if options["as_json"] and options["as_csv"]:
            raise JaxlimitsError("choose one of --json and --csv")
        if not options["no_cache"]:
            cache.enable()
        self._check_outputs()

    def _check_outputs(self) -> None:
        """Fail before the run, and never write over an input."""
        from jaxlimits.results import atomic

        options = self.options
        inputs = [*options["files"], *options["patch"], options.get("cross_sections")]
        taken = {Path(path).expanduser().resolve() for path in inputs if path}
        for path in filter(None, (options.get(key) for key in ("output", "plot", "hepdata"))):
            atomic.check_writable(path)
            if (target := Path(path).expanduser().resolve()) in taken:
                raise JaxlimitsError(
                    f"{path} is also an input or another output; choose another name"
                )
            taken.add(target)
        if options["plot"]:
            from jaxlimits.report import plot

            plot.new_figure(options["plot"])

    def settings(self) -> dict[str, Any]:
        from jaxlimits.cli import inputs

        names = ("level", "precision", "seed", "budget", "method")
        chosen = {name: self.options[name] for name in names if name in self.options}
        return chosen | {"prior": inputs.prior(self.options), "progress": self.progress}

    def toy_settings(self) -> dict[str, Any]:
        chosen = {
            name: self.options[name]
            for name in ("toys", "ensemble", "blind")
            if self.options[name] is not None
        }
        if address := self.options["scheduler"]:
            try:
                chosen["client"] = self.enter_context(
                    optional_module("distributed", "dask").Client(address)
                )
            except (OSError, ValueError) as error:
                raise JaxlimitsError(f"no Dask scheduler at {address}: {error}") from None
        return chosen

    def progress(self, stage: str, fraction: float) -> None:
        if time.monotonic() - self.started < _QUIET_SECONDS or not sys.stderr.isatty():
            return
        if self.bar is None:
            from rich.console import Console
            from rich.progress import Progress

            self.bar = self.enter_context(Progress(console=Console(stderr=True), transient=True))
            self.bar.add_task(stage, total=1.0)
        self.bar.update(self.bar.task_ids[0], description=stage, completed=min(fraction, 0.999))

    def report(self, result: Any, save: bool = True) -> None:
        """Print first, so that a file that cannot be written does not cost the result."""
        from jaxlimits.results.display import printable

        if self.bar is not None:
            self.bar.stop()
        options = self.options
        text = "\n\n".join(table.text() for table in result.tables()) + "\n"
        click.echo(
            result.to_json()
            if options["as_json"]
            else result.to_csv()
            if options["as_csv"]
            else text,
            nl=False,
        )
        for note in result.notes:
            click.echo(printable(f"Note: {note}"), err=True)
        if options["output"] and save:
            result.save(options["output"])
        if options["plot"]:
            from jaxlimits.report import plot

            plot.save(result, options["plot"])

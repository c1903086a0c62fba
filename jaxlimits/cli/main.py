"""The commands."""

import dataclasses
import gc
import io
import os
import sys
from typing import Any

import click

import jaxlimits as jl
from jaxlimits.cli import options as shared
from jaxlimits.cli.session import Session
from jaxlimits.errors import ImproperPosteriorError, JaxlimitsError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(jl.__version__, message="%(version)s")
def commands() -> None:
    """Bayesian upper limits on Poisson processes, from pyhf workspaces and Combine datacards.

    Several files are combined, with nuisances of one name correlated.
    """


def _model(options: dict[str, Any]) -> Any:
    from jaxlimits.cli import inputs

    return inputs.model(options)


@commands.command()
@shared.model
@shared.inference()
@shared.method
@shared.output
def limit(**options: Any) -> None:
    """An upper limit, with its numerical error."""
    with Session(options) as session:
        result = jl.upper_limit(_model(options), **session.settings())
        assert result.posterior is not None
        notes, flat = list(result.notes), None
        try:
            notes += jl.check(result.posterior).remarks()
        except JaxlimitsError as error:
            notes.append(f"the fit could not be checked: {error}")
        if result.posterior.prior == jl.Correlated():
            try:
                flat = result.posterior.with_prior("flat").limit(result.level)
            except ImproperPosteriorError:
                notes.append("the flat prior gives an improper posterior here, and so no limit")
            except JaxlimitsError as error:
                notes.append(f"no limit under the flat prior: {error}")
        session.report(dataclasses.replace(result, flat=flat, notes=tuple(notes)))


@commands.command()
@shared.model
@click.option(
    "--kind", type=click.Choice(["central", "shortest"]), default="central", show_default=True
)
@shared.inference(level=0.6827)
@shared.method
@shared.output
def interval(**options: Any) -> None:
    """A two-sided credible interval."""
    with Session(options) as session:
        session.report(jl.interval(_model(options), kind=options["kind"], **session.settings()))


@commands.command()
@shared.model
@shared.output
def inspect(**options: Any) -> None:
    """A model's channels, yields, shares of A_tot and priors."""
    with Session(options) as session:
        session.report(jl.inspect(_model(options)))


@commands.command()
@shared.model
@click.option("--signal", default=0.0, show_default=True, help="The true signal strength.")
@click.option("--asimov", is_flag=True, help="One limit at the expected counts, instead of bands.")
@shared.ensemble
@shared.inference(precision=0.02)
@shared.output
@click.pass_context
def expected(context: click.Context, /, **options: Any) -> None:
    """The expected limit: mean, median and bands."""
    with Session(options) as session:
        model, settings = _model(options), session.settings() | session.toy_settings()
        if not options["asimov"]:
            return session.report(jl.expected_limit(model, signal=options["signal"], **settings))
        if settings.keys() & {"toys", "client"}:
            raise JaxlimitsError("--asimov uses no pseudo-experiments: drop --toys and --scheduler")
        if context.get_parameter_source("precision") is click.core.ParameterSource.DEFAULT:
            del settings["precision"]
        return session.report(jl.asimov_limit(model, signal=options["signal"], **settings))


@commands.command()
@shared.model
@click.option(
    "--sigma", multiple=True, required=True, metavar="S", help="True signals: 1,2,5 or 0.1:10:0.1."
)
@click.option(
    "--acceptance", type=float, help="The true acceptance, for the exact sums of section 6."
)
@click.option("--k", type=float, help="Trials of the auxiliary measurement.")
@click.option("--m", type=float, help="Its successes, if they are fixed.")
@click.option(
    "--auxiliary-rate", type=float, help="Trials per unit luminosity, if their number fluctuates."
)
@click.option("--luminosity", type=float, help="The luminosity L, by default 1.")
@click.option("--background-rate", type=float, help="Background events per unit luminosity.")
@click.option("--matching", is_flag=True, help="Use the coverage-matching prior of eq. 6.15.")
@shared.ensemble
@shared.inference(precision=0.01)
@shared.output
def coverage(**options: Any) -> None:
    """Frequentist coverage: of a model by pseudo-experiments, or of section 6 exactly.

    \b
    The exact sums are chosen by the options given:
      --acceptance --k               eq. 6.8
      --acceptance --auxiliary-rate  eq. 6.13
      --acceptance --k --m           eq. 6.18
      --k --m                        eq. 6.20
    """
    with Session(options) as session:
        from jaxlimits.cli import inputs

        sigma = inputs.numbers(options["sigma"], "--sigma")
        names = ("acceptance", "k", "m", "auxiliary_rate", "luminosity", "background_rate")
        given = {name: options[name] for name in names if options[name] is not None}
        if not given and not options["matching"]:
            settings = session.settings() | session.toy_settings()
            return session.report(jl.coverage.simulate(_model(options), sigma, **settings))
        others = (
            "files",
            "observed",
            "background",
            "efficiency",
            "example",
            "toys",
            "ensemble",
            "cutoff",
        )
        if any(options[name] for name in others) or options["prior"] != "correlated":
            raise JaxlimitsError("the exact sums have their own model and prior: give no other")
        prior = "matching" if options["matching"] else "correlated"
        return session.report(
            jl.coverage.curve(
                sigma, gamma=options["gamma"], level=options["level"], prior=prior, **given
            )
        )


@commands.command()
@shared.model
@click.option(
    "--cross-sections",
    metavar="FILE",
    help="CSV rows of POINT,CROSS_SECTION for unit signal strength.",
)
@click.option("--unit", default="", help="The unit of the cross sections.")
@click.option("--hepdata", metavar="FILE", help="Write a HEPData submission, named .tar.gz.")
@shared.ensemble
@shared.inference()
@shared.method
@shared.output
def scan(**options: Any) -> None:
    """Limits over a patchset, a list of cards or a list of masses.

    --toys adds expected bands. A JSON --output is written after each point, and the same
    command resumes from it. --mass takes 110,120 or 110:140:5.
    """
    with Session(options) as session:
        from jaxlimits.cli import inputs

        models = inputs.scan_models(options)
        sections = options["cross_sections"] and inputs.cross_sections(
            options["cross_sections"], models
        )
        resumable = bool(options["output"]) and not options["output"].lower().endswith(".csv")
        settings = session.settings() | session.toy_settings()
        result = jl.scan(
            models,
            cross_sections=sections,
            unit=options["unit"],
            output=options["output"] if resumable else None,
            **settings,
        )
        session.report(result, save=not resumable)
        if options["hepdata"]:
            jl.export_hepdata(result, options["hepdata"])
        if failed := [point for point in result.points if point.failure]:
            raise JaxlimitsError(
                f"{len(failed)} of {result.planned} points failed; {failed[0].name}: "
                f"{failed[0].failure}"
            )


def _study(name: str, summary: str) -> None:
    @commands.command(name, help=summary)
    @shared.model
    @shared.inference()
    @shared.method
    @shared.output
    def command(**options: Any) -> None:
        with Session(options) as session:
            session.report(getattr(jl, name)(_model(options), **session.settings()))


_study("impacts", "How much each nuisance and group moves the limit.")
_study("robustness", "The limit under other reasonable priors.")
_study("check", "Posterior yields against the data, and a p-value.")


def main() -> None:
    """Run a command. Every failure that is not a bug ends in one line, and a non-zero status."""
    # Importing and tracing make millions of objects that never become garbage.
    gc.set_threshold(200_000, 20, 100)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        commands(prog_name="jaxlimits", standalone_mode=False)
        gc.freeze()
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted; existing files are intact.", err=True)
        # A compilation in another thread cannot be cancelled, and need not be waited for.
        os._exit(130)
    except (JaxlimitsError, OSError, MemoryError) as error:
        from jaxlimits.results.display import printable

        click.echo(printable(f"Error: {str(error) or 'out of memory'}"), err=True)
        # Not sys.exit: it would flush again to a standard output that may be the full disk.
        os._exit(1) if isinstance(error, OSError) else sys.exit(1)

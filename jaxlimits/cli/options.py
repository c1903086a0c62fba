"""The options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

Decorator = Callable[[Any], Any]


def _together(*options: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


_NUMBER_OR_PRIOR = (
    "A number, VALUE+-ERROR (a normal truncated at zero), or a prior such as gamma:1,0.2."
)

model = _together(
    click.argument("files", nargs=-1, metavar="[FILE]..."),
    click.option(
        "--patch",
        multiple=True,
        metavar="FILE",
        help="A JSON patch or patchset; one for each workspace.",
    ),
    click.option(
        "--point",
        multiple=True,
        metavar="NAME",
        help="A point of the patchset, by name or as 700,250.",
    ),
    click.option("--poi", metavar="NAME", help="The parameter of interest, if not the file's."),
    click.option(
        "--measurement", metavar="NAME", help="The workspace's measurement, if not the first."
    ),
    click.option("--mass", multiple=True, metavar="M", help="The value of $MASS in a datacard."),
    click.option(
        "--keyword",
        multiple=True,
        metavar="WORD=VALUE",
        help="The value of another $WORD in a datacard.",
    ),
    click.option(
        "--freeze",
        multiple=True,
        metavar="NAME",
        help="Hold a parameter or group at its starting value.",
    ),
    click.option(
        "--set",
        "set_",
        multiple=True,
        metavar="NAME=VALUE",
        help="Hold a parameter or group at a value.",
    ),
    click.option(
        "--rename",
        multiple=True,
        metavar="N:OLD=NEW",
        help="Rename a nuisance of the Nth file in a combination.",
    ),
    click.option(
        "--observed",
        multiple=True,
        type=float,
        metavar="N",
        help="Count events instead of reading a file; repeat for more channels.",
    ),
    click.option("--background", multiple=True, metavar="B", help=_NUMBER_OR_PRIOR),
    click.option(
        "--efficiency",
        multiple=True,
        metavar="E",
        help="Signal events per unit σ, written like --background.",
    ),
    click.option(
        "--example", is_flag=True, help="Use the bundled, invented Higgs-style combination."
    ),
)


def inference(level: float = 0.95, precision: float = 0.005) -> Decorator:
    return _together(
        click.option("--level", default=level, show_default=True, help="The credibility."),
        click.option(
            "--prior",
            type=click.Choice(["correlated", "flat"]),
            default="correlated",
            show_default=True,
        ),
        click.option(
            "--gamma",
            default=0.0,
            help="Multiply the prior by μ_S^-gamma, or the flat one by σ^-gamma.",
        ),
        click.option(
            "--cutoff", type=float, help="The largest μ_S, or the largest σ of the flat prior."
        ),
        click.option(
            "--acceptance-from",
            multiple=True,
            metavar="CHANNEL",
            help="Sum A_tot over these channels only.",
        ),
        click.option(
            "--precision",
            default=precision,
            show_default=True,
            help="The relative numerical error to reach.",
        ),
        click.option("--seed", default=0, show_default=True),
        click.option(
            "--budget",
            default=900.0,
            show_default=True,
            help="Seconds after which one integration gives up.",
        ),
    )


method = click.option(
    "--method",
    type=click.Choice(["auto", "quadrature", "importance", "hmc", "joint"]),
    default="auto",
    show_default=True,
)

ensemble = _together(
    click.option("--toys", type=int, metavar="N", help="The number of pseudo-experiments."),
    click.option(
        "--ensemble",
        type=click.Choice(["prior", "fixed", "posterior", "auxiliary", "predictive"]),
        help="Where their true nuisances come from.",
    ),
    click.option(
        "--blind",
        multiple=True,
        metavar="CHANNEL",
        help="Use nothing that depends on this channel's counts.",
    ),
    click.option(
        "--scheduler", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler."
    ),
)

output = _together(
    click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text."),
    click.option("--csv", "as_csv", is_flag=True, help="Print CSV instead of text."),
    click.option(
        "--output", "-o", metavar="FILE", help="Also save the result, as JSON or, if so named, CSV."
    ),
    click.option("--plot", metavar="FILE", help="Draw the result to a .pdf, .png or .svg file."),
    click.option(
        "--no-cache",
        is_flag=True,
        envvar="JAXLIMITS_NO_CACHE",
        help="Neither read nor keep compiled programs.",
    ),
)

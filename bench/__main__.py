"""Run the studies and print their tables in Markdown."""

import subprocess
import sys

import click
import jax

from bench import calibration, ceilings, features, single_channel, speed
from jaxlimits.numerics import devices

DEFAULT = (
    "workspaces",
    "cards",
    "roostats",
    "tables",
    "python",
    "commands",
    "large",
    "ceilings",
    "blackjax",
)


@click.command()
@click.argument(
    "studies",
    nargs=-1,
    type=click.Choice([*DEFAULT, "accuracy", "every-card", "cross-check", "calibration", "all"]),
)
@click.option(
    "--model", "names", multiple=True, help="Use these models of bench/models.py instead."
)
@click.option("--method", "methods", multiple=True, help="Calibrate only these methods.")
@click.option(
    "--seconds", default=30.0, show_default=True, help="Sampling time for each peer and model."
)
@click.option("--seeds", type=int, help="By default 20 for T, and 100 for the calibration.")
def main(studies, names, methods, seconds, seeds):
    """With no STUDIES, every timing. `all` adds the accuracy tests and the calibration."""
    jax.config.update("jax_enable_x64", True)
    actions = {
        "accuracy": lambda: subprocess.run([sys.executable, "-m", "pytest", "-q"], check=True),
        "workspaces": lambda: speed.against_nuts(
            names or speed.LARGE_WORKSPACES, seeds or 20, seconds
        ),
        "cards": lambda: speed.against_nuts(names or speed.CARDS, seeds or 20, seconds),
        "roostats": lambda: speed.against_roostats(seconds),
        "tables": single_channel.tables_and_grid,
        "python": features.from_python,
        "commands": features.from_the_command_line,
        "large": features.large_jobs,
        "ceilings": lambda: ceilings.gaps(
            names or ("example", "sbottom_A", "1Lbb", "generated_1000", "generated_10000")
        ),
        "blackjax": lambda: ceilings.against_blackjax(names or ("example", "sbottom_A")),
        "every-card": speed.every_card,
        "cross-check": lambda: speed.cross_check(names or speed.CROSS_CHECKS, seconds),
        "calibration": lambda: calibration.calibrate(
            names or calibration.MODELS, methods or calibration.METHODS, seeds or 100
        ),
    }
    print(f"JAX {jax.__version__} on {devices.description()}")
    for study in actions if "all" in studies else studies or DEFAULT:
        actions[study]()
        jax.clear_caches()


main()

"""Plots. Each draws on `ax`, or on a new figure, in the current style, and returns the axes."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxlimits.errors import JaxlimitsError, optional_module
from jaxlimits.inference.posterior import Posterior
from jaxlimits.inference.results import Inference, Interval, Limit
from jaxlimits.report.inspection import Inspection
from jaxlimits.results import atomic
from jaxlimits.results.base import Result
from jaxlimits.results.display import percent, printable
from jaxlimits.studies.check import Check
from jaxlimits.studies.coverage import Coverage
from jaxlimits.studies.cutoff import CutoffStudy
from jaxlimits.studies.expected import Expected
from jaxlimits.studies.impacts import Impacts
from jaxlimits.studies.projection import Projection
from jaxlimits.studies.robustness import Robustness
from jaxlimits.studies.scan_result import Scan

_GREEN, _YELLOW, _RED = "#4daf4a", "#ffd92f", "#e41a1c"


def _axes(ax: Any) -> Any:
    return (
        optional_module("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
        if ax is None
        else ax
    )


def _text(name: str) -> str:
    """A user's name, which matplotlib must not read as a formula."""
    return printable(name).replace("$", r"\$")


def _posterior_of(source: Posterior | Inference) -> Posterior:
    found = source.posterior if isinstance(source, Inference) else source
    if not isinstance(found, Posterior):
        raise JaxlimitsError("this plot needs a posterior, which a saved result does not hold")
    return found


def _rows(ax: Any, names: list[str]) -> None:
    ax.set_yticks(
        range(len(names)),
        [_text(name) for name in names],
        fontsize="x-small" if len(names) > 12 else "small",
    )
    ax.tick_params(axis="y", which="minor", left=False, right=False)
    ax.set_ylim(len(names) - 0.4, -0.6)


def posterior(result: Limit | Interval | Posterior, ax: Any = None) -> Any:
    """The density of σ, with the limit or interval shaded."""
    found, ax = _posterior_of(result), _axes(ax)
    result = result.limit(float(result.levels[-1])) if isinstance(result, Posterior) else result
    low, high = (
        (result.lower, result.upper) if isinstance(result, Interval) else (0.0, result.value)
    )
    first, last = found.quantile([0.005, 0.99])
    right = max(1.08 * high if first < 0.3 * last else high, last + 0.1 * (last - first))
    left = 0.0 if first < 0.3 * last else min(first - 0.1 * (last - first), low or first)
    sigma = np.sort(
        np.append(
            np.linspace(left + 2e-3 * (right - left), right, 126),
            [max(low, left + 1e-3 * (right - left)), high],
        )
    )
    density = found.density(sigma)
    ax.plot(sigma, density, color="C0", label=f"{_text(result.prior)} prior")
    ends = f"{low:.3g} to {high:.3g}" if isinstance(result, Interval) else f"< {high:.3g}"
    ax.fill_between(
        sigma,
        density,
        where=(sigma >= low) & (sigma <= high),
        color="C0",
        alpha=0.3,
        label=f"{percent(result.level)}: {ends}",
    )
    ax.set(
        xlabel=_text(result.poi),
        ylabel="Posterior density",
        xlim=(left, right),
        ylim=(0, 1.2 * density.max()),
    )
    ax.legend(loc="upper right")
    return ax


def nuisance(source: Posterior | Inference, *names: str, ax: Any = None) -> Any:
    """Prior against posterior for one nuisance, or their 68 and 95 % contours for two."""
    grids, after, before = _posterior_of(source).nuisance_density(*names)
    ax = _axes(ax)
    for density, label, colour, style in (
        (before, "prior", "grey", "--"),
        (after, "posterior", "C0", "-"),
    ):
        if density is None:
            continue
        if len(names) == 1:
            ax.plot(grids[0], density, style, color=colour, label=label)
            continue
        ranked = np.sort(density.ravel())
        heights = np.unique(np.interp([0.05, 0.32], np.cumsum(ranked) / ranked.sum(), ranked))
        ax.contour(*grids, density.T, heights, colors=colour, linestyles=style)
        ax.plot([], [], style, color=colour, label=label)
    ax.set(xlabel=_text(names[0]), ylabel=_text(names[1]) if len(names) == 2 else "Density")
    if len(names) == 1:
        ax.set_ylim(bottom=0)
    ax.legend()
    return ax


def limits(scan: Scan, ax: Any = None) -> Any:
    """Limits against one scanned value, with the expected bands and the theory curve."""
    ax, labels = _axes(ax), scan.labels
    points = (
        sorted(scan.points, key=lambda p: p.values[labels[0]]) if len(labels) == 1 else scan.points
    )
    x = [p.values[labels[0]] for p in points] if len(labels) == 1 else range(len(points))
    theory = np.array([p.cross_section or 1.0 for p in points])
    if any(p.bands for p in points):
        bands = np.array([p.bands or [np.nan] * 5 for p in points]).T * theory
        ax.fill_between(x, bands[0], bands[4], color=_YELLOW, label="95 % expected")
        ax.fill_between(x, bands[1], bands[3], color=_GREEN, label="68 % expected")
        ax.plot(x, bands[2], "k--", label="Median expected")
    if any(p.limit for p in points):
        ax.plot(
            x,
            np.array([p.limit for p in points], float) * theory,
            "ko-",
            markersize=4,
            label="Observed",
        )
    ax.plot(x, theory, color=_RED, label="Theory")
    absolute = any(p.cross_section for p in points)
    quantity = (
        f"cross section{f' [{_text(scan.unit)}]' if scan.unit else ''}"
        if absolute
        else "signal strength"
    )
    ax.set(ylabel=f"{percent(scan.level)} limit on {quantity}", yscale="log")
    ax.margins(x=0, y=0.25)
    if len(labels) == 1:
        ax.set_xlabel(_text(labels[0]))
    else:
        ax.set_xticks(x, [_text(p.name) for p in points], rotation=90, fontsize="x-small")
    ax.legend(fontsize="small", ncols=2)
    return ax


def exclusion(scan: Scan, ax: Any = None) -> Any:
    """Where the limit on the signal strength is 1, in the plane of two scanned values."""
    if len(scan.labels) != 2:
        raise JaxlimitsError("exclusion contours need a scan over exactly two numeric values")
    ax = _axes(ax)
    x, y = (np.array([p.values[label] for p in scan.points], float) for label in scan.labels)
    bands = np.log(np.array([p.bands or [np.nan] * 5 for p in scan.points], float)).T
    curves = [(np.log(scan.strengths()), "Observed", "-", "k"), (bands[2], "Expected", "--", "k")]
    for values, label, style, colour in [
        *curves,
        (bands[1], "68 % expected", ":", _GREEN),
        (bands[3], "", ":", _GREEN),
    ]:
        known = np.isfinite(values)
        if (
            known.sum() >= 3
            and np.linalg.matrix_rank([x[known] - x[known][0], y[known] - y[known][0]]) == 2
        ):
            ax.tricontour(x[known], y[known], values[known], [0.0], colors=colour, linestyles=style)
            ax.plot([], [], style, color=colour, label=label)
    shown = np.where(np.isfinite(curves[0][0]), curves[0][0], bands[2]) / np.log(10)
    reach = min(np.nanmax(np.abs(shown), initial=0.1), 1)
    dots = ax.scatter(
        x, y, c=shown, cmap="coolwarm", vmin=-reach, vmax=reach, edgecolors="grey", zorder=3
    )
    ax.figure.colorbar(dots, ax=ax, label="log$_{10}$ of the limit", extend="both")
    ax.set(xlabel=_text(scan.labels[0]), ylabel=_text(scan.labels[1]))
    ax.use_sticky_edges = False
    ax.margins(0.05)
    ax.legend(fontsize="small")
    return ax


def expected(result: Expected, ax: Any = None) -> Any:
    """The distribution of the limit, with its bands."""
    ax, bands, known = _axes(ax), result.bands, np.isfinite(result.limits)
    ax.axvspan(bands[0], bands[4], ymax=0.8, color=_YELLOW, label="95 %")
    ax.axvspan(bands[1], bands[3], ymax=0.8, color=_GREEN, label="68 %")
    span = (0.7 * bands[0], 1.3 * bands[4])
    limits, weights = result.limits[known], result.weights[known]
    ax.hist(limits, 50, range=span, weights=weights, histtype="step", color="k")
    ax.axvline(
        result.median, ymax=0.8, color="k", linestyle="--", label=f"median {result.median:.3g}"
    )
    ax.set(
        xlabel=f"{percent(result.level)} limit",
        ylabel="Probability",
        ylim=(0, 1.25 * ax.get_ylim()[1]),
    )
    ax.legend(loc="upper center", ncols=3, fontsize="small", columnspacing=1)
    return ax


def coverage(
    x: Any, values: Any = None, ax: Any = None, *, level: float | None = None, **style: Any
) -> Any:
    """A `Coverage` result, or coverage values against x. They are dots, since coverage jumps."""
    ax, errors = _axes(ax), None
    if isinstance(x, Coverage):
        x, values, errors, level = x.sigma, x.coverage, x.error, x.level
        ax.set_xlabel("True signal")
    ax.errorbar(x, values, errors, **{"fmt": "o", "markersize": 1.5 if len(x) > 50 else 4} | style)
    if level is not None:
        ax.axhline(level, color="grey", linestyle="--", linewidth=1)
    ax.set_ylabel("Coverage")
    return ax


def coverage_map(
    sigma: Any, acceptance: Any, values: Any, ax: Any = None, *, level: float = 0.95
) -> Any:
    """Coverage [sigma, acceptance] as colours: red under the level, and blue over it."""
    ax, colours = _axes(ax), optional_module("matplotlib.colors", "plot")
    norm = colours.TwoSlopeNorm(level, min(np.min(values), level - 0.01), 1.0)
    mesh = ax.pcolormesh(
        np.ravel(sigma),
        np.ravel(acceptance),
        np.transpose(values),
        cmap="RdBu",
        norm=norm,
        rasterized=True,
    )
    ax.figure.colorbar(mesh, ax=ax, label="Coverage")
    ax.set(xlabel="True cross section", ylabel="True acceptance")
    return ax


def _channel_axis(ax: Any, channels: tuple[str, ...]) -> None:
    starts = [i for i, name in enumerate(channels) if i == 0 or name != channels[i - 1]]
    for start in starts[1:]:
        ax.axvline(start, color="grey", linewidth=0.5)
    centres = (np.array(starts) + np.append(starts[1:], len(channels))) / 2
    ax.set_xticks(
        centres,
        [_text(channels[i]) for i in starts],
        rotation=90 if len(starts) > 4 else 0,
        fontsize="x-small",
    )
    ax.tick_params(axis="x", which="both", length=0)
    ax.set_xlim(0, len(channels))


def yields(result: Check, ax: Any = None) -> Any:
    """The posterior yield of each bin against the data."""
    ax, edges = _axes(ax), np.arange(len(result.total) + 1)
    ax.stairs(result.total, edges, fill=True, color="C1", label="Signal")
    ax.stairs(result.total - result.signal, edges, fill=True, color="#a6cee3", label="Background")
    ax.stairs(
        result.total + result.total_sd,
        edges,
        baseline=result.total - result.total_sd,
        fill=True,
        color="k",
        alpha=0.25,
        label="Posterior sd",
    )
    ax.errorbar(
        edges[:-1] + 0.5,
        result.observed,
        np.sqrt(result.observed),
        fmt="ko",
        markersize=3,
        linewidth=1,
        label="Data",
    )
    _channel_axis(ax, result.channel)
    ax.set(
        ylabel="Events",
        yscale="log",
        ylim=(
            max(0.3 * result.total.min(), 0.03),
            10 * max(result.total.max(), result.observed.max()),
        ),
    )
    ax.legend(fontsize="small", ncols=2)
    return ax


def acceptance(result: Inspection, ax: Any = None) -> Any:
    """Each channel's share of A_tot."""
    ax = _axes(ax)
    ax.barh(range(len(result.channels)), [100 * (c["share"] or 0) for c in result.channels])
    _rows(ax, [channel["name"] for channel in result.channels])
    ax.set_xlabel("Share of the signal [%]")
    return ax


def impacts(result: Impacts, ax: Any = None, *, most: int = 20) -> Any:
    """The largest changes in the limit when one nuisance is fixed."""
    ax, rows = _axes(ax), [row for row in result.nuisances if row.change is not None][:most]
    changes, errors = (
        100 * np.array([(row.change, row.error) for row in rows], float).T / result.limit.value
    )
    ax.barh(range(len(rows)), changes, xerr=errors, color="C0")
    ax.axvline(0, color="k", linewidth=1)
    _rows(ax, [f"{row.name} ({row.pull:+.2f} ± {row.width:.2f})" for row in rows])
    ax.set_xlabel("Change in the limit if fixed [%]")
    return ax


def robustness(result: Robustness, ax: Any = None) -> Any:
    """The limit under each choice of prior."""
    ax, rows, nominal = _axes(ax), result.variations, result.limit
    ax.axvspan(
        nominal.value - nominal.error, nominal.value + nominal.error, color="grey", alpha=0.3
    )
    ax.axvline(nominal.value, color="grey")
    aspects = list(dict.fromkeys(row.aspect for row in rows))
    for i, row in enumerate(rows):
        if row.limit is None:
            ax.text(
                0.02,
                i,
                row.status,
                transform=ax.get_yaxis_transform(),
                va="center",
                color=_RED,
                fontsize="small",
            )
        else:
            ax.errorbar(
                row.limit, i, xerr=row.error, fmt="o", color=f"C{aspects.index(row.aspect)}"
            )
    for number, aspect in enumerate(aspects):
        ax.plot([], [], "o", color=f"C{number}", label=aspect)
    ax.legend(fontsize="small")
    _rows(ax, [row.choice for row in rows])
    ax.set_xlabel(f"{percent(nominal.level)} limit on {_text(nominal.poi)}")
    return ax


def projection(result: Projection, ax: Any = None) -> Any:
    ax = _axes(ax)
    ax.errorbar(
        result.luminosity,
        result.limits,
        result.errors,
        marker="o",
        label=f"systematics: {result.systematics}",
    )
    ax.set(
        xlabel="Luminosity / nominal",
        ylabel=f"Expected {percent(result.level)} limit",
        xscale="log",
        ylim=(0, 1.2 * np.max(result.limits)),
    )
    ax.xaxis.set_major_formatter("{x:g}")
    ax.legend()
    return ax


def cutoff(result: CutoffStudy, ax: Any = None, **style: Any) -> Any:
    """The flat-prior limit against its cutoff, with the asymptote of eq. 3.7 (Fig. 1)."""
    ax = _axes(ax)
    (line,) = ax.loglog(result.cutoffs, result.limits, **style)
    if result.c0 is not None:
        asymptote = result.asymptote(result.cutoffs)
        shown = asymptote > 0.2 * result.limits.min()
        ax.loglog(
            result.cutoffs[shown], asymptote[shown], "--", color=line.get_color(), linewidth=1
        )
    ax.set(xlabel="Cutoff of the flat prior", ylabel=f"{percent(result.level)} limit")
    return ax


def weights(source: Posterior | Inference, ax: Any = None) -> Any:
    """The weights of the kept points, over their mean. A long right tail is a warning."""
    values = _posterior_of(source).nuisance_values()[1]
    ax, ratio = _axes(ax), np.maximum(values * len(values), 1e-4)
    ax.hist(
        ratio, np.geomspace(ratio.min() / 1.1, ratio.max() * 1.1, 60), histtype="step", color="C0"
    )
    ax.set(xlabel="Weight / mean weight", ylabel="Points", xscale="log", yscale="log")
    return ax


def tuning(result: Inference, ax: Any = None) -> Any:
    """The held-out variance of eq. 5.9 at each step of each round of tuning."""
    if not result.diagnostics.get("tuning"):
        raise JaxlimitsError(f'no proposal was tuned for {result.method}; use method="importance"')
    ax = _axes(ax)
    for number, variances in enumerate(result.diagnostics["tuning"], 1):
        ax.plot(variances, label=f"round {number}")
    ax.set(xlabel="Adam step", ylabel="Variance / variance at the start")
    ax.legend()
    return ax


def show(result: Result, ax: Any = None) -> Any:
    """The usual plot for any result."""
    if isinstance(result, Scan):
        return (exclusion if len(result.labels) == 2 else limits)(result, ax=ax)
    usual: dict[type, Any] = {
        Limit: posterior,
        Interval: posterior,
        Expected: expected,
        Coverage: coverage,
        Check: yields,
        Inspection: acceptance,
        Impacts: impacts,
        Robustness: robustness,
        Projection: projection,
        CutoffStudy: cutoff,
    }
    if type(result) not in usual:
        raise JaxlimitsError(f"there is no plot of a {type(result).__name__}")
    return usual[type(result)](result, ax=ax)


def new_figure(path: str | os.PathLike[str]) -> tuple[Any, str]:
    """A figure that needs no display, and the format that a file's name asks for."""
    figure = optional_module("matplotlib.figure", "plot").Figure(layout="constrained")
    kind, known = Path(path).suffix[1:].lower(), ("pdf", "png", "svg", "eps", "jpg")
    if kind not in known:
        raise JaxlimitsError(f"{path}: the name of a plot must end in one of {', '.join(known)}")
    return figure, kind


def save(result: Result, path: str | os.PathLike[str]) -> None:
    """Write a result's usual plot, in the format that the name implies."""
    figure, kind = new_figure(path)
    show(result, figure.subplots())
    content = io.BytesIO()
    figure.savefig(content, format=kind, dpi=150)
    atomic.write(path, content.getvalue())

"""Expected limits (section 3.7)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.inference.limits import upper_limit
from jaxlimits.inference.results import Limit
from jaxlimits.inference.settings import Settings, check_count, checked_level
from jaxlimits.model.model import Model
from jaxlimits.numerics.arrays import Array, double_precision, real, require
from jaxlimits.priors.signal import CORRELATED, SignalPrior, signal_prior
from jaxlimits.results.base import Result, provenance
from jaxlimits.results.display import Table, percent, with_error
from jaxlimits.studies import count_sums
from jaxlimits.studies.toys.ensembles import MAX_TOYS, Ensemble
from jaxlimits.studies.toys.limits import FAILED, ToyLimits, analyse, count_statuses

BANDS = np.array([0.025, 0.16, 0.5, 0.84, 0.975])
_DEFAULT_TOYS = 1000


@dataclass(frozen=True, kw_only=True, repr=False)
class Expected(Result):
    """`bands` are the 2.5, 16, 50, 84 and 97.5 % points of the limit.

    `limits`, `limit_errors`, `weights` and `status` have one entry for each pseudo-experiment,
    or for each count of an exact sum.
    """

    mean: float
    mean_error: float
    median: float
    median_error: float
    bands: Array
    band_errors: Array
    level: float
    prior: str
    signal: float
    ensemble: str
    method: str
    limits: Array
    limit_errors: Array
    weights: Array
    status: tuple[str, ...]

    arrays: ClassVar[tuple[str, ...]] = (
        "bands",
        "band_errors",
        "limits",
        "limit_errors",
        "weights",
    )

    def records(self) -> list[dict[str, Any]]:
        rows = zip(map(percent, BANDS), self.bands, self.band_errors, strict=True)
        points = [
            {"quantity": f"quantile {name}", "limit": value, "error": error}
            for name, value, error in rows
        ]
        return [*points, {"quantity": "mean", "limit": self.mean, "error": self.mean_error}]

    def table(self) -> Table:
        rows = [(r["quantity"], with_error(r["limit"], r["error"])) for r in self.records()]
        rows += [
            ("prior", self.prior),
            ("ensemble", f"{self.ensemble}, true signal {self.signal:g}"),
            ("method", self.method),
        ]
        return Table(f"Expected limit at {percent(self.level)} credibility", rows)


def _checked_signal(signal: Any) -> float:
    value = real(signal, "signal")
    require(value.ndim == 0 and 0 <= value < np.inf, f"signal must be one number ≥ 0, not {signal}")
    return float(value)


@double_precision
def expected_limit(
    model: Model,
    *,
    level: float = 0.95,
    signal: float = 0.0,
    ensemble: str | None = None,
    toys: int | None = None,
    prior: SignalPrior | str = CORRELATED,
    blind: Sequence[str] = (),
    client: Any = None,
    memory: dict[str, Any] | None = None,
    **settings: Any,
) -> Expected:
    """The distribution of the limit, E[σ_ul] = Σ wₙ·σ_ul(n) (eq. 3.31), at a true `signal`.

    The true nuisances come from their "prior" (eq. 3.33), or from the background-only
    "posterior" if the model has a free factor. They can also be "fixed" (eq. 3.32), with or
    without "auxiliary" measurements that fluctuate, and "predictive" draws σ too (eq. 3.16).

    One bin with few nuisances is summed exactly unless `toys` is given. Otherwise there are
    1,000 pseudo-experiments, each to a `precision` of 2 %. `client` is a Dask client.
    """
    level, prior, signal = checked_level(level), signal_prior(prior), _checked_signal(signal)
    chosen = Settings.of(settings, precision=0.02)
    if toys is not None:
        check_count(toys, "toys", 2, MAX_TOYS)
    source = Ensemble(model, prior, ensemble, blind, chosen, memory=memory)
    if signal and source.name == "predictive":
        raise JaxlimitsError("the predictive ensemble draws the signal from its prior; give none")
    exact = None if toys else count_sums.exact_limits(source, signal, level)
    if exact is None:
        found = analyse(
            source.generate(toys or _DEFAULT_TOYS, signal), prior, level, chosen, client
        )
        weights = np.full(len(found.limit), 1 / len(found.limit))
        method = f"{len(found.limit):,} pseudo-experiments"
        numbers = _from_toys(found)
    else:
        (found, weights), method = exact, "exact sum over the count"
        index = np.searchsorted(np.cumsum(weights), BANDS)
        numbers = (
            weights @ found.limit,
            weights @ found.error,
            found.limit[index],
            found.error[index],
        )
    mean, mean_error, bands, band_errors = numbers
    return Expected(
        mean=float(mean),
        mean_error=float(mean_error),
        median=float(bands[2]),
        median_error=float(band_errors[2]),
        bands=bands,
        band_errors=band_errors,
        level=level,
        prior=str(prior),
        signal=signal,
        ensemble=source.name,
        method=method,
        limits=found.limit,
        limit_errors=found.error,
        weights=weights,
        status=tuple(found.status.tolist()),
        notes=(*source.notes, *count_statuses(found.status)),
        provenance=provenance(
            model.sources, **chosen.record(model, prior), blind=source.blind, toys=toys
        ),
    )


def _from_toys(found: ToyLimits) -> tuple[float, float, Array, Array]:
    """The mean and bands. A band's error is half the range of its rank ± one binomial sigma."""
    good = found.status != FAILED
    limits, lost = found.limit[good], np.mean(~good)
    reach = np.sqrt(BANDS * (1 - BANDS) / len(limits)) + lost
    low, bands, high = np.quantile(limits, np.clip([BANDS - reach, BANDS, BANDS + reach], 0, 1))
    mean_error = np.hypot(limits.std(ddof=1) / np.sqrt(len(limits)), lost * np.ptp(limits))
    return limits.mean(), mean_error, bands, (high - low) / 2


@double_precision
def asimov_limit(
    model: Model,
    *,
    signal: float = 0.0,
    ensemble: str = "fixed",
    blind: Sequence[str] = (),
    **options: Any,
) -> Limit:
    """The limit if every bin observed its expectation: a quick estimate of the median.

    The expectation is at the starting values, or is the mean of another ensemble. The other
    options are those of `upper_limit`.
    """
    settings = Settings(seed=options.get("seed", 0))
    source = Ensemble(
        model, signal_prior(options.get("prior", CORRELATED)), ensemble, blind, settings
    )
    count = 1 if ensemble in ("fixed", "auxiliary") else 2**14
    means = source.means(count, _checked_signal(signal), np.random.default_rng(settings.seed)).mean(
        axis=1
    )
    notes = (
        *source.notes,
        f"Asimov counts: the mean of the {ensemble} ensemble at signal {signal:g}",
    )
    return upper_limit(source.model.with_observed(means).annotated(notes=notes), **options)

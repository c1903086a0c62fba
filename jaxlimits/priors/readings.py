"""Priors from a central value and an uncertainty, which can be read in more than one way."""

from collections.abc import Callable

from jaxlimits.errors import JaxlimitsError, unknown_name
from jaxlimits.priors.base import Prior
from jaxlimits.priors.families import Beta, Gamma, LogNormal, Mixture, TruncatedNormal

FAMILIES = ("normal", "gamma", "lognormal", "beta", "mixture")
READINGS = ("mean", "median", "mode")


def prior_from_estimate(
    value: float,
    uncertainty: float,
    family: str = "gamma",
    reading: str = "mean",
    maximum: float | None = None,
) -> Prior:
    """The prior of a positive quantity quoted as value ± uncertainty.

    `reading` says whether the value is the prior's mean, median or mode. The uncertainty is
    the standard deviation; for "normal" it is the scale before truncation at zero. "beta"
    lives on [0, maximum], by default ten uncertainties above the value. "mixture" gives equal
    weights to the normal, gamma and log-normal priors.
    """
    from scipy.optimize import brentq

    if family not in FAMILIES:
        raise unknown_name("prior family", family, FAMILIES)
    if reading not in READINGS:
        raise unknown_name("reading", reading, READINGS)
    if not (value > 0 and uncertainty > 0):
        raise JaxlimitsError(f"value and uncertainty must be positive: {value} ± {uncertainty}")
    if family == "mixture":
        return Mixture([prior_from_estimate(value, uncertainty, f, reading) for f in FAMILIES[:3]])
    top = value + 10 * uncertainty if maximum is None else maximum
    makers: dict[str, Callable[[float], Prior]] = {
        "normal": lambda centre: TruncatedNormal(centre, uncertainty),
        "gamma": lambda centre: Gamma(centre, uncertainty),
        "lognormal": lambda centre: LogNormal(centre, uncertainty),
        "beta": lambda centre: Beta.from_moments(centre, uncertainty, top),
    }
    make = makers[family]
    if reading == ("mode" if family == "normal" else "mean"):
        return make(value)
    if family == "normal":
        low, high = value - 20 * uncertainty, value + uncertainty
    elif family == "beta":
        room = 0.999 * max(top * top / 4 - uncertainty**2, 0) ** 0.5
        low = max(value - uncertainty, top / 2 - room)
        high = min(value + uncertainty, top / 2 + room)
    else:
        low, high = 0.999 * value, value + 1.01 * uncertainty
    try:
        return make(brentq(lambda centre: _read(make(centre), reading) - value, low, high))
    except ValueError:
        raise JaxlimitsError(
            f"no {family} prior of width {uncertainty:g} has its {reading} at {value:g}"
        ) from None


def _read(prior: Prior, reading: str) -> float:
    if reading == "mean":
        return prior.moments()[0]
    if reading == "median":
        return float(prior.quantile(0.5))
    if isinstance(prior, Gamma):
        return max(prior.mean - prior.sd**2 / prior.mean, 0.0)
    if isinstance(prior, LogNormal):
        return prior.mean / (1 + (prior.sd / prior.mean) ** 2) ** 1.5
    assert isinstance(prior, Beta)
    rising, falling = max(prior.a - 1, 0.0), max(prior.b - 1, 1e-300)
    return prior.scale * rising / (rising + falling)

"""Whether the model describes the data."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.inference.limits import posterior
from jaxlimits.inference.posterior import Posterior
from jaxlimits.model.binned import poisson
from jaxlimits.model.model import Model
from jaxlimits.numerics.arrays import Array, double_precision
from jaxlimits.results.base import Result
from jaxlimits.results.display import Table, with_error

_DRAWS = 1024
_BAD_FIT = 0.01
_CLEAR_EXCESS = 3.0


@dataclass(frozen=True, kw_only=True, repr=False)
class Check(Result):
    """Posterior yields for each bin, and the posterior-predictive p-value of the deviance.

    `excess` is the median of σ over its distance to the 16 % point: about 1.4 for a posterior
    that peaks at zero, and the number of standard deviations for one that is far from it.
    """

    channel: tuple[str, ...]
    bin: tuple[int, ...]
    observed: Array
    total: Array
    total_sd: Array
    signal: Array
    p_value: float
    p_value_error: float
    excess: float

    arrays: ClassVar[tuple[str, ...]] = ("observed", "total", "total_sd", "signal")

    def records(self) -> list[dict[str, Any]]:
        names = ("channel", "bin", *self.arrays)
        return [
            dict(zip(names, row, strict=True))
            for row in zip(*(getattr(self, n) for n in names), strict=True)
        ]

    def remarks(self) -> list[str]:
        remarks = []
        if self.excess > _CLEAR_EXCESS:
            remarks.append(
                f"the data prefer a signal, about {self.excess:.0f} standard deviations "
                "above zero; consider an interval"
            )
        if self.p_value < _BAD_FIT:
            worst = int(np.argmax(np.abs(self.observed - self.total) / np.sqrt(self.total + 1)))
            remarks.append(
                f"the model fits the data badly (posterior-predictive p < {_BAD_FIT}); "
                "the worst is "
                f"channel {self.channel[worst]!r}, bin {self.bin[worst]}"
            )
        return remarks

    def table(self) -> Table:
        rows = [
            (
                r["channel"],
                str(r["bin"]),
                f"{r['observed']:.8g}",
                with_error(r["total"], r["total_sd"]),
                f"{r['signal']:.3g}",
            )
            for r in self.records()
        ]
        title = f"Posterior-predictive p-value {with_error(self.p_value, self.p_value_error)}"
        return Table(
            title, rows, ("channel", "bin", "observed", "posterior mean", "of which signal")
        )


@double_precision
def check(model: Model | Posterior, **options: Any) -> Check:
    """p = P(deviance of replicated counts ≥ deviance of the data), over the posterior.

    Give a posterior, or a model with the options of `posterior`.
    """
    found = model if isinstance(model, Posterior) else posterior(model, **options)
    if not isinstance(found.model, Model):
        raise JaxlimitsError("only a binned model can be checked against its counts")
    generator = np.random.default_rng(found.settings.seed)
    position = found.points.first(4 * _DRAWS).resampled(_DRAWS, generator)
    sigma = found.problem.conditional_quantiles(position, generator.random(_DRAWS))
    means, background = (
        np.maximum(found.problem.means_at(position, s), 0) for s in (sigma, 1e-12 * sigma)
    )
    observed = found.model.observed
    p_value = float(np.mean(poisson(generator.poisson(means), means) <= poisson(observed, means)))
    low, median = np.quantile(sigma, [0.16, 0.5])
    sizes = [channel.observed.size for channel in found.model.channels]
    return Check(
        channel=tuple(np.repeat(list(found.model.bins), sizes).tolist()),
        bin=tuple(j for size in sizes for j in range(size)),
        observed=observed,
        total=means.mean(axis=1),
        total_sd=means.std(axis=1),
        signal=(means - background).mean(axis=1),
        p_value=p_value,
        p_value_error=float(np.sqrt((p_value * (1 - p_value) + 1 / _DRAWS) / _DRAWS)),
        excess=float(median / max(median - low, 1e-300)),
        notes=found.model.notes,
        provenance=found.provenance(),
    )

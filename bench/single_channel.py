"""Tables 2 to 4 and a coverage grid, beside the same sums in SciPy."""

import numpy as np
from scipy import integrate, optimize, special, stats

import jaxlimits as jl
from bench.timing import header, process, row, timed, warm

_GRID = (
    "jl.coverage.binomial_auxiliary(np.linspace(0.01, 10, 1000)[:, None], np.linspace(0.02, "
    "0.3, 1000), k=225, luminosity=100, background_rate=0.02, level=0.9)"
)


def _survival(sigma, n, b, density, low, high):
    """1 − eq. 3.23."""
    return integrate.quad(
        lambda e: special.gammaincc(n + 1, sigma * e + b) * density(e), low, high
    )[0] / special.gammaincc(n + 1, b)


def _scipy_table():
    def normal(sd):
        norm = sd * np.sqrt(2 * np.pi) * special.ndtr(1 / sd)
        return lambda e: np.exp(-0.5 * ((e - 1) / sd) ** 2) / norm

    def gamma(sd):
        return lambda e, u=sd**-2: (
            np.exp(special.xlogy(u - 1, e * u) - e * u - special.gammaln(u)) * u
        )

    cells = [(n, b) for n in range(21) for b in range(9)]
    limits = [special.gammainccinv(n + 1, 0.1 * special.gammaincc(n + 1, b)) - b for n, b in cells]
    for density in (family(sd) for family in (normal, gamma) for sd in (0.1, 0.2)):
        limits += [
            optimize.brentq(
                lambda s, *a: _survival(s, *a, 0, 3) - 0.1, 1, 50, (n, b, density), 1e-8
            )
            for n, b in cells
        ]
    return np.array(limits)


def _table():
    n, b, sd = np.arange(21)[:, None], np.arange(9), np.array([0.1, 0.2])[:, None, None]
    blocks = [
        jl.counting_limits(n, b, e, level=0.9)
        for e in (1.0, jl.TruncatedNormal(1, sd), jl.Gamma(1, sd))
    ]
    return np.concatenate([block.ravel() for block in blocks])


def _scipy_coverage(sigma, acceptances):
    """Eq. 6.8 at one σ. ñ falls as m does, so each search starts from the last."""
    needed, n = [], 0
    m = np.arange(
        stats.binom.ppf(1e-10, 225, acceptances.min()),
        stats.binom.isf(1e-10, 225, acceptances.max()) + 1,
    )
    for a in m + 1:
        norm, ends = special.betaln(a, 227 - a), special.betaincinv(a, 227 - a, [1e-12, 1 - 1e-12])

        def density(e, a=a, norm=norm):
            return np.exp(special.xlogy(a - 1, e) + (226 - a) * np.log1p(-e) - norm)

        while _survival(100 * sigma, n, 2, density, *ends) < 0.1:
            n += 1
        needed.append(n)
    mean = (sigma * acceptances[:, None] + 0.02) * 100
    return (
        stats.binom.pmf(m, 225, acceptances[:, None]) * stats.poisson.sf(np.array(needed) - 1, mean)
    ).sum(axis=1)


def tables_and_grid():
    header("task", "warm [s]", "SciPy [s]", "ratio", "largest difference")
    ours, (theirs, limits) = warm(_table, 9)[1], timed(_scipy_table)
    row(
        "945 cells of Tables 2 to 4",
        ours,
        theirs,
        theirs / ours,
        float(np.abs(_table() - limits).max()),
    )
    sigma, acceptance = np.linspace(0.01, 10, 1000), np.linspace(0.02, 0.3, 1000)

    def grid():
        return jl.coverage.binomial_auxiliary(
            sigma[:, None], acceptance, k=225, luminosity=100, background_rate=0.02, level=0.9
        )

    values, ours = grid(), timed(grid)[0]
    chosen = np.arange(50, 1000, 100)
    by_row, rows = timed(lambda: [_scipy_coverage(sigma[i], acceptance) for i in chosen])
    row(
        "10⁶ points of eq. 6.8; SciPy shares ñ along a row",
        ours,
        100 * by_row,
        100 * by_row / ours,
        float(np.abs(values[chosen] - rows).max()),
    )
    by_point, points = timed(
        lambda: [_scipy_coverage(sigma[i], acceptance[i : i + 1])[0] for i in chosen]
    )
    row(
        "the same; SciPy point by point",
        ours,
        1e5 * by_point,
        1e5 * by_point / ours,
        float(np.abs(values[chosen, chosen] - points).max()),
    )
    print(
        "\nPeak memory of the grid: "
        f"{process('-c', f'import numpy as np, jaxlimits as jl; {_GRID}')[1]:.2f} GB"
    )

"""Drawing from one source of points until a precision is met."""

from collections.abc import Callable, Iterable

import jax
import numpy as np

from jaxlimits.inference.measure import Measurement
from jaxlimits.inference.points import Points, Quantiles
from jaxlimits.inference.settings import Clock
from jaxlimits.inference.tally import Tally
from jaxlimits.numerics.arrays import Array

Draws = Callable[[int, Array], Iterable[tuple[Points, Measurement]]]

LEAST_DRAWS = 4096
_KEPT_POINTS, _KEPT_NUMBERS = 2**16, 2**23


class Stream:
    """Tallies draws from one source, and keeps the first of them."""

    def __init__(
        self,
        draws: Draws,
        units: int,
        levels: Array,
        start: Quantiles,
        independent: bool,
        clock: Clock,
    ) -> None:
        self.draws, self.levels, self.independent, self.clock = draws, levels, independent, clock
        self.tally = Tally(levels, start, units)
        self.kept: list[tuple[Points, Measurement]] = []

    def add(self, count: int, tick: Callable[[], None] = lambda: None) -> None:
        for points, found in self.draws(count, self.tally.cuts):
            room = np.clip(_KEPT_NUMBERS // len(points.position), LEAST_DRAWS, _KEPT_POINTS)
            if self.tally.count < room or self.clock.settings.keep_all:
                self.kept.append((points, found))
            self.tally.add(found.masses.log_mass - points.log_proposal, found.masses)
            tick()
        self.lost = False
        if self.tally.recentre() > 0.35:
            # Too far to extrapolate. Solve on the kept points, and count them again there.
            points = self.points()
            self.tally = Tally(
                self.levels, points.quantiles(self.levels, self.tally.cuts, 0.01), points.units
            )
            found = points.measure(self.tally.cuts)
            self.kept = [(points, found)]
            self.tally.add(found.masses.log_mass - points.log_proposal, found.masses)
            self.lost = self.tally.recentre() > 0.35

    def points(self) -> Points:
        first = self.kept[0][0]
        position = np.hstack([jax.device_get(points.position) for points, _ in self.kept])
        log_proposal = np.concatenate([points.log_proposal for points, _ in self.kept])
        return Points(first.problem, position, log_proposal, first.units, first.normalised_proposal)

    def measured(self) -> tuple[Points, Measurement]:
        found = jax.tree.map(
            lambda *parts: np.concatenate(parts, axis=-1), *(f for _, f in self.kept)
        )
        return self.points(), found

    def quantiles(self) -> Quantiles:
        return self.tally.quantiles(self.independent)

    def needed(self, precision: float) -> float:
        """How many points the precision takes."""
        found = self.quantiles()
        return float(
            self.tally.count * min((found.errors / found.values).max() / precision, 1e9) ** 2
        )

    def finish(
        self, name: str, planned: float, complaint: Callable[[], str | None], patience: float
    ) -> str | None:
        """Draw until the precision and the checks are met, or return the check that stays unmet.

        Rounds are sized beforehand, with a margin, so that stopping rarely depends on luck.
        """
        clock, settings, grace = self.clock, self.clock.settings, np.inf
        goal = settings.samples or max(1.2 * planned, LEAST_DRAWS)
        state = ""
        while True:
            count = int(min(goal, 8 * self.tally.count + 8 * LEAST_DRAWS)) - self.tally.count
            if count > 0:
                self.add(count, lambda: clock.tick(name, self.tally.count / goal, state))  # noqa: B023
            found, needed, failure = self.quantiles(), self.needed(settings.precision), complaint()
            failure = "too few points lie beyond the limit" if self.lost else failure
            state = failure or f"the relative error is {(found.errors / found.values).max():.2g}"
            if failure:
                grace = min(grace, patience * self.tally.count)
                if self.tally.count >= grace:
                    return failure
            if settings.samples and self.tally.count < settings.samples:
                continue
            if not failure and (settings.samples or needed <= self.tally.count):
                return None
            goal = max(
                0 if settings.samples else 1.15 * needed,
                self.tally.count * (2 if failure else 1.15),
            )

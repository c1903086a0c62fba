"""Drawing from one source of points until a precision is met."""

from collections.abc import Callable, Iterable

import numpy as np

from jaxlimits.inference.measure import Masses, Measurement
from jaxlimits.inference.points import Points, Quantiles
from jaxlimits.inference.settings import Clock
from jaxlimits.inference.tally import Tally
from jaxlimits.numerics.arrays import Array, joined

Draws = Callable[[int, Array], Iterable[tuple[Points, Measurement]]]

LEAST_DRAWS = 4096
_KEPT_NUMBERS = 2**23


class Stream:
    """Tallies draws from one source, and keeps the first `keep` of them, memory allowing."""

    def __init__(
        self,
        draws: Draws,
        units: int,
        levels: Array,
        start: Quantiles,
        independent: bool,
        clock: Clock,
        keep: float,
    ) -> None:
        self.draws, self.levels, self.independent, self.clock = draws, levels, independent, clock
        self.tally, self.keep = Tally(levels, start, units), keep
        self.kept: list[tuple[Points, Measurement]] = []

    def add(self, count: int, tick: Callable[[], None] = lambda: None) -> None:
        # The tally holds Python's lock, which the threads that draw also need; so call it seldom.
        waiting: list[tuple[Array, Masses]] = []
        drawn = self.tally.count
        for points, found in self.draws(count, self.tally.cuts):
            room = np.clip(_KEPT_NUMBERS // len(points.position), LEAST_DRAWS, self.keep)
            if drawn < room or self.keep == np.inf:
                self.kept.append((points, found))
            waiting.append((found.masses.log_mass - points.log_proposal, found.masses))
            drawn += len(points.log_proposal)
            if drawn - self.tally.count >= 2 * LEAST_DRAWS:
                self.tally.add(*joined(waiting))
                waiting = []
            tick()
        if waiting:
            self.tally.add(*joined(waiting))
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
        position = joined([points.position for points, _ in self.kept])
        log_proposal = joined([points.log_proposal for points, _ in self.kept])
        return Points(first.problem, position, log_proposal, first.units, first.normalised_proposal)

    def measured(self) -> tuple[Points, Measurement]:
        return self.points(), joined([found for _, found in self.kept])

    def quantiles(self) -> Quantiles:
        return self.tally.quantiles(self.independent)

    def needed(self, precision: float) -> float:
        """How many points the precision takes."""
        found = self.quantiles()
        shortfall = min((found.errors / found.values).max() / precision, 1e9)
        return float(min(self.tally.count * shortfall**2, self.clock.settings.enough))

    def finish(
        self,
        name: str,
        planned: float,
        complaint: Callable[[], str | None],
        patience: float,
        least: int = 0,
        growth: float = 2,
    ) -> str | None:
        """Draw until the precision and the checks are met, or return the check that stays unmet.

        Rounds are sized beforehand, with a margin, so that stopping rarely depends on luck. A
        complaint makes the sample grow by `growth`, up to `patience` times its size.
        """
        clock, settings, grace = self.clock, self.clock.settings, np.inf
        goal = settings.samples or max(1.2 * planned, LEAST_DRAWS, least)
        state = ""
        while True:
            # A long plan is revised as it goes, since one large term can inflate it.
            count = int(min(goal, 1.5 * self.tally.count + 8 * LEAST_DRAWS)) - self.tally.count
            if count > 0:
                self.add(count, lambda: clock.tick(name, self.tally.count / goal, state))  # noqa: B023
            found, failure = self.quantiles(), complaint()
            needed = max(self.needed(settings.precision), least)
            failure = "too few points lie beyond the limit" if self.lost else failure
            state = failure or f"the relative error is {(found.errors / found.values).max():.2g}"
            if failure:
                grace = min(grace, patience * self.tally.count, 2 * settings.enough)
                if self.tally.count >= grace:
                    return failure
            if settings.samples and self.tally.count < settings.samples:
                continue
            if not failure and (settings.samples or needed <= self.tally.count):
                return None
            goal = max(
                settings.samples or 1.08 * needed, self.tally.count * (growth if failure else 1.08)
            )

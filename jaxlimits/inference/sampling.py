"""Choosing between importance sampling and the chains, and running the one chosen."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxlimits.errors import ConvergenceError
from jaxlimits.inference import cost
from jaxlimits.inference.chains import Chains, Mixing
from jaxlimits.inference.importance import Sampler
from jaxlimits.inference.laplace import Mode, bent
from jaxlimits.inference.measure import Measurement
from jaxlimits.inference.points import Points, Quantiles
from jaxlimits.inference.problem import Problem
from jaxlimits.inference.settings import Clock, Settings
from jaxlimits.inference.stream import LEAST_DRAWS, Stream
from jaxlimits.model.base import DENSE_DIMENSION
from jaxlimits.numerics.arrays import Array, joined

_ROUNDS, _MOST_ROUNDS = 2, 4  # of tuning after the first: to settle doubts, and to save time
_TRIAL, _KEPT_TRIAL = 8192, 2**17
_FUNNEL_DRAWS = 2**16
_SMALL_PEAK = 0.05  # a share of the mass that the audit could overlook
_HOPELESS = 0.01  # a predicted effective share of the sample


@dataclass
class Run:
    """What a method made: points to keep, and the quantiles from everything that it drew."""

    points: Points
    quantiles: Quantiles
    method: str
    reason: str
    diagnostics: dict[str, Any] = field(default_factory=dict)


class MonteCarlo:
    """A pilot of chains, which trains and audits the importance sampler and can replace it."""

    def __init__(
        self, problem: Problem, mode: Mode, levels: Array, settings: Settings, clock: Clock
    ) -> None:
        problem = bent(problem, mode)
        self.problem, self.levels, self.settings, self.clock = problem, levels, settings, clock
        for_chains, for_sampler = np.random.default_rng(settings.seed).spawn(2)
        self.chains = Chains(problem, mode, levels, for_chains, clock)
        self.sampler = Sampler(problem, levels, for_sampler)
        self.trial_size = int(np.clip(128 * problem.dimension, _TRIAL / 4, _TRIAL))
        warm = self._warm_up()
        self.start, self.warm = warm.quantiles(), warm.measured()
        self._new_pilot()
        self.restarted, self.shorten_after = False, 100

    def _warm_up(self) -> Stream:
        chains = self.chains
        blocks = chains.warm_up()
        tilt, tail = chains.tuning.tilt, np.minimum(self.levels, 1 - self.levels)
        guess = Quantiles(tilt.cut, None, tail / np.abs(tilt.width))

        def draws(_: int, cuts: Array) -> list[tuple[Points, Measurement]]:
            return [chains.weighted(blocks, cuts)]

        warm = Stream(draws, chains.count, self.levels, guess, False, self.clock, np.inf)
        warm.add(0)
        return warm

    def run(self) -> Run:
        method = self.settings.method
        if method == "hmc":
            return self.by_chains("it was asked for")
        outcome = self.by_importance(forced=method != "auto")
        if isinstance(outcome, Run):
            return outcome
        if method != "auto":
            raise ConvergenceError(
                f"importance sampling cannot be trusted on this model: {outcome}. "
                'Use method "auto" or "hmc"'
            )
        return self.by_chains(f"importance sampling was set aside: {outcome}")

    def by_chains(self, reason: str) -> Run:
        if least := self.chains.fill_funnels():
            self._new_pilot()
        stream, chains = self.pilot, self.chains

        def complaint() -> str | None:
            heavy = stream.tally.dominance > 0.04 and stream.tally.pareto_k()[1] > 0.7
            if heavy or stream.tally.dominance > 0.1:
                return f"one draw holds {stream.tally.dominance:.0%} of the variance"
            failure = chains.complaint()
            if failure and chains.mixing.count > self.shorten_after:
                self.shorten_after = 2 * chains.mixing.count
                chains.shorten_steps()
            return failure

        planned = stream.needed(self.settings.precision)
        failure = stream.finish("hmc", planned, complaint, 200, least, growth=1.3)
        if failure:
            raise ConvergenceError(f"the chains did not converge: {failure}")
        extra = {
            "chains": chains.count,
            "rhat": chains.mixing.rhat,
            "acceptance": float(np.mean(chains.mixing.accepted) / chains.mixing.count),
            "leapfrog_steps": int(chains.tuning.steps),
        }
        return Run(
            stream.points(), stream.quantiles(), "hmc", reason, stream.tally.diagnostics() | extra
        )

    def tuned_trial(self, forced: bool) -> Stream | str:
        """Tune the proposal and try it, or say why that is not worth doing."""
        sampler, precision = self.sampler, self.settings.precision
        if self.problem.dimension > DENSE_DIMENSION:
            return f"it is limited to {DENSE_DIMENSION} nuisances"
        if self.chains.peaks.smallest_share < _SMALL_PEAK:
            return "the posterior has a small, separate peak"
        if sampler.joint and len(funnels := self.chains.funnels.coordinates):
            name = self.problem.model.sampled[funnels[0] - 1].name
            return f"{name!r} opens a funnel, along which σ cannot be drawn"
        training, audit = sampler.training(*self.warm), sampler.training(*self.pilot.measured())
        sampler.start(training, np.asarray(self.chains.tuning.whitening.dense))
        if (share := sampler.efficiency_on(audit)) < _HOPELESS:
            return f"no Student-t fits the posterior (predicted efficiency {share:.1g})"
        sampler.tune(training)
        trial = self._stream(self.start, _KEPT_TRIAL)
        trial.add(self.trial_size)
        chains = joined([training, audit])
        chains = chains._replace(weight=chains.weight / 2)
        for round_ in range(_MOST_ROUNDS):
            size = trial.tally.count
            doubtful = round_ < _ROUNDS and sampler.complaint(trial.tally, audit)
            if trial.needed(precision) < 12 * size and not doubtful:
                break
            if not forced and self._chains_are_faster(trial, 8.0):
                break
            self.clock.tick("tuning", 0.5)
            drawn = sampler.training(*trial.measured())
            sampler.retune(sampler.pooled(chains, drawn, trial.tally.log_mass))
            trial = self._stream(trial.quantiles(), _KEPT_TRIAL)
            trial.add(2 * size)
        return trial

    def by_importance(self, forced: bool) -> Run | str:
        """A run, or the reason why there is none."""
        trial, sampler, precision = self.tuned_trial(forced), self.sampler, self.settings.precision
        if isinstance(trial, str):
            return trial
        audit = sampler.training(*self.pilot.measured())
        if not forced and self._chains_are_faster(trial, 3.0):
            return "the chains reach the precision sooner"
        if (
            not forced
            and not self._fits_well(trial)
            and max(trial.tally.pareto_k()) > 0.8
            and (failure := sampler.complaint(trial.tally, audit))
        ):
            return failure
        # Draws that chose or tuned the proposal never enter the estimate.
        stream = self._stream(trial.quantiles(), self.settings.keep)

        name = "joint" if sampler.joint else "importance"
        planned = max(trial.needed(precision), self.trial_size)

        def complaint() -> str | None:
            strict = stream.tally.count < min(2 * planned, 16 * _TRIAL) or not self._fits_well(
                stream
            )
            return sampler.complaint(stream.tally, audit, strict) or self._disagreement(stream)

        patience = 32 if forced or self._fits_well(trial) else 4
        least = _FUNNEL_DRAWS if self.chains.open_funnel() else 0
        if failure := stream.finish(name, planned, complaint, patience, least):
            if self._fits_well(stream):
                self._restart_chains(stream)
            return failure
        extra = {"degrees_of_freedom": sampler.proposal.dof.tolist(), "tuning": sampler.history}
        reason = "it was asked for" if forced else "its weights passed the audit against the chains"
        return Run(
            stream.points(), stream.quantiles(), name, reason, stream.tally.diagnostics() | extra
        )

    def _stream(self, start: Quantiles, keep: float) -> Stream:
        sampler = self.sampler
        return Stream(
            sampler.source(), sampler.units, self.levels, start, sampler.joint, self.clock, keep
        )

    def _new_pilot(self) -> None:
        chains, keep = self.chains, self.settings.keep
        chains.mixing = Mixing(chains.position.mean(axis=1))
        self.pilot = Stream(
            chains.draws, chains.count, self.levels, self.start, False, self.clock, keep
        )
        self.pilot.add(LEAST_DRAWS // 2)

    def _restart_chains(self, stream: Stream) -> None:
        self.chains.restart(stream.points())
        self.restarted = True
        self._new_pilot()

    @staticmethod
    def _fits_well(stream: Stream) -> bool:
        """Whether heavy weights are a rare exception, rather than the rule that biases a limit."""
        return stream.tally.effective_size > 0.1 * stream.tally.count

    def _chains_are_faster(self, trial: Stream, margin: float) -> bool:
        # If a proposal fits, its variance comes from a rare region that the pilot has yet to see.
        if self._fits_well(trial):
            return False
        precision, steps = self.settings.precision, int(self.chains.tuning.steps)
        chains = max(self.pilot.needed(precision), 2 * LEAST_DRAWS) * cost.chain_draw(
            self.problem, steps
        )
        return margin * chains < trial.needed(precision) * cost.importance_draw(self.problem)

    def _disagreement(self, stream: Stream) -> str | None:
        if self._pull(stream) > 4 and self._fits_well(stream) and not self.restarted:
            self._restart_chains(stream)
        pull = self._pull(stream)
        return f"it differs from the chains by {pull:.1f} σ" if pull > 5 else None

    def _pull(self, stream: Stream) -> float:
        ours, theirs = stream.quantiles(), self.pilot.quantiles()
        pull = np.abs(ours.values - theirs.values) / (
            np.hypot(ours.errors, theirs.errors) + 1e-5 * ours.values
        )
        return float(pull.max())

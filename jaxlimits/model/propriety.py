"""Whether a posterior exists, decided from a model's structure before any sampling.

With P(A_tot < ε) ~ ε^D and N₀ events in bins without background, the prior σ^−γ needs
1 − D < γ < 1 + N₀, and the correlated prior μ_S^−γ needs only γ < 1 + N₀.
"""

import dataclasses
import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from jaxlimits.errors import ImproperPosteriorError, JaxlimitsError
from jaxlimits.model.base import BaseModel
from jaxlimits.model.channels import Sample, is_proportional
from jaxlimits.model.custom import CustomModel
from jaxlimits.model.model import Model
from jaxlimits.model.modifiers import BinShift, Factor, Formula, PerBin, Shape, parameters_of
from jaxlimits.model.parameters import Parameter
from jaxlimits.numerics.arrays import Array
from jaxlimits.priors.base import FLOOR, Prior
from jaxlimits.priors.families import Free
from jaxlimits.priors.signal import Correlated, PowerLaw, SignalPrior, Uncorrelated

# Free factors that only appear in products are flat up to this multiple of their start.
_DEGENERATE_RANGE = 1e3


@dataclass(frozen=True)
class _Entry:
    """One bin of one sample that can have a yield."""

    bin: int
    signal: bool
    factors: frozenset[str]  # floating parameters to which the yield is proportional
    orders: frozenset[tuple[str, float]]  # those that can take it to zero, and their D
    formulas: frozenset[str]
    opaque: bool  # a shape or formula may take it to zero, or below


def _order(parameter: Parameter, slope: float = 1.0, offset: float = 0.0) -> float:
    prior = parameter.prior
    if parameter.fixed or slope == 0:
        return math.inf
    if offset == 0:
        return prior.order_at_zero()
    ends = sorted(offset + slope * bound for bound in (prior.lower, prior.upper))
    return 1.0 if ends[0] <= FLOOR and ends[1] > 0 else math.inf


def _reach(sample: Sample) -> Array:
    """How far the sample's shifts can move each bin within their parameters' ranges."""
    reach = np.zeros(sample.yields.size)
    for modifier in sample.modifiers:
        if isinstance(modifier, Shape):
            parameter = modifier.parameter
            ends = (
                [parameter.start]
                if parameter.fixed
                else [parameter.prior.lower, parameter.prior.upper]
            )
            sides = [side for side in (modifier.up, modifier.down) if side is not None]
            step = np.max([np.abs(side - sample.yields) for side in sides], axis=0)
            reach += step * abs(modifier.scale) * min(max(map(abs, ends)), 1e100)
        elif isinstance(modifier, BinShift):
            reach += np.abs(modifier.size) * [1e100 if p else 0 for p in modifier.parameters]
    return reach


def _entries(model: Model) -> list[_Entry]:
    entries = []
    for channel, sample in model.samples():
        scalars = [m for m in sample.modifiers if isinstance(m, Factor)]
        scalars = [m for m in scalars if m.parameter.name != model.poi.name]
        if any(m.parameter.fixed and m.offset + m.slope * m.parameter.start == 0 for m in scalars):
            continue
        per_bin = [m for m in sample.modifiers if isinstance(m, PerBin)]
        formulas = [m for m in sample.modifiers if isinstance(m, Formula)]
        arguments = frozenset(p.name for m in formulas for p in parameters_of(m) if not p.fixed)
        factors = [m.parameter for m in scalars if is_proportional(m)]
        orders = [(m.parameter.name, _order(m.parameter, m.slope, m.offset)) for m in scalars]
        negative = any(
            not m.parameter.fixed
            and min(m.offset + m.slope * np.clip(end, -1e100, 1e100) for end in _ends(m.parameter))
            < -FLOOR
            for m in scalars
        )
        reach = _reach(sample)
        shifts = sample.morphing.total is None and not sample.morphing.logarithmic
        signal = sample.scales_with(model.poi.name)
        for j in np.flatnonzero((np.abs(sample.yields) > 0) | (reach > 0)).tolist():
            own = [p for m in per_bin if (p := m.parameters[j])]
            vanishing = orders + [(p.name, _order(p)) for p in own]
            entries.append(
                _Entry(
                    model.bins[channel.name].start + j,
                    signal,
                    frozenset(p.name for p in factors + own if not p.fixed),
                    frozenset(pair for pair in vanishing if pair[1] < math.inf),
                    arguments,
                    bool(arguments or negative or (shifts and reach[j] >= sample.yields[j])),
                )
            )
    return entries


def _ends(parameter: Parameter) -> tuple[float, float]:
    return parameter.prior.lower, parameter.prior.upper


@dataclass(frozen=True)
class Verdict:
    """A model that is safe to integrate, and what is known about the tail of its posterior."""

    model: BaseModel
    undecided: bool = False  # the tail has to be tested numerically
    events_without_background: float = 0.0
    artificially_bounded: frozenset[str] = frozenset()


def examine(model: BaseModel, prior: SignalPrior, moment: float = 0.0) -> Verdict:
    """Raise if the posterior, or its moment of the given order, provably does not exist."""
    bounded = isinstance(prior, Prior) and (not moment or prior.upper < math.inf)
    if isinstance(model, CustomModel):
        if isinstance(prior, Correlated) and (
            (model.eta is None and model.sampled) or prior.channels
        ):
            raise JaxlimitsError(
                "the correlated prior of your own likelihood is defined by eta(theta, nu) alone: "
                "give eta, or use prior=Uncorrelated()"
            )
        return Verdict(model, undecided=not bounded)
    assert isinstance(model, Model)
    entries = _entries(model)
    _refuse_impossible_counts(model, entries)
    included = model.in_channels(prior.channels if isinstance(prior, Correlated) else None)
    _refuse_missing_signal(model, prior, entries, included)
    bare = np.ones(model.observed.size, bool)
    bare[[entry.bin for entry in entries if not entry.signal]] = False
    lone_events = float(model.observed[bare].sum())
    if isinstance(prior, PowerLaw) and prior.gamma >= 1 + lone_events:
        raise ImproperPosteriorError(
            f"the posterior diverges at σ = 0: gamma = {prior.gamma:g} must be below "
            f"{1 + lone_events:g}, one more than the events seen where there is no background"
        )
    tamed = _without_flat_directions(model, entries)
    changed = frozenset(n for n, p in tamed.parameters.items() if p is not model.parameters[n])
    undecided = (
        not bounded and model.constraint is None and _undecided(model, prior, entries, moment)
    )
    return Verdict(tamed, undecided, lone_events, changed)


def _undecided(model: Model, prior: SignalPrior, entries: list[_Entry], moment: float) -> bool:
    """Raise if the tail is provably too heavy; otherwise say whether it still might be."""
    correlated = isinstance(prior, Correlated)
    if isinstance(prior, Uncorrelated) and prior.cutoff:
        return False
    if not isinstance(prior, PowerLaw) or not model.likelihood.linear:
        return True
    if correlated and not moment:
        return False
    needed = moment if correlated else 1 - prior.gamma + moment
    _refuse_heavy_tail(model, prior, entries, needed, moment)
    signal = [entry for entry in entries if entry.signal]
    return any(e.opaque for e in signal) and all(e.opaque or e.orders for e in signal)


def _refuse_impossible_counts(model: Model, entries: list[_Entry]) -> None:
    empty = model.observed > 0
    empty[[entry.bin for entry in entries]] = False
    if model.likelihood.floor is not None:
        empty &= np.isinf(model.likelihood.floor[:, 0])
    for channel, sample in model.samples():
        if sample.morphing.floor > 0:
            empty[model.bins[channel.name]] = False
    if empty.any():
        position = int(np.argmax(empty))
        raise JaxlimitsError(
            f"{model.place(position)}: {model.observed[position]:g} events are observed where "
            "neither signal nor background is expected, so the likelihood is zero"
        )


def _refuse_missing_signal(
    model: Model, prior: SignalPrior, entries: list[_Entry], included: Array
) -> None:
    name = model.poi.name
    if model.likelihood.linear and not any(entry.signal for entry in entries):
        raise JaxlimitsError(f"there is no signal: every yield that {name!r} scales is zero")
    if isinstance(prior, Correlated) and not any(e.signal and included[e.bin] for e in entries):
        where = f" in {', '.join(prior.channels)}" if prior.channels else ""
        raise JaxlimitsError(
            f"{name!r} scales no signal{where}, so A_tot and the correlated prior are "
            "undefined; use the flat prior (--prior flat, or prior=Uncorrelated())"
        )


def _refuse_heavy_tail(
    model: Model, prior: PowerLaw, entries: list[_Entry], needed: float, moment: float
) -> None:
    """Find D: the cheapest way, in powers of ε, to make every signal entry of order ε."""
    covers = {frozenset(name for name, _ in e.orders) for e in entries if e.signal}
    if frozenset() in covers:
        return
    cost: dict[str, float] = {}
    by_bin = defaultdict(list)
    for entry in entries:
        by_bin[entry.bin].append(entry)
        cost |= {name: min(order, cost.get(name, order)) for name, order in entry.orders}
    # A bin without signal that a factor empties suppresses that factor by εⁿ.
    for position, present in by_bin.items():
        if not any(entry.signal for entry in present):
            for name in set.intersection(*({n for n, _ in e.orders} for e in present)):
                cost[name] += model.observed[position]
    order, names = _cheapest_cover(covers, cost, needed + 1e-9)
    if order > needed + 1e-9:
        return
    culprits = ", ".join(map(repr, names))
    power = order + (1 if isinstance(prior, Correlated) else prior.gamma)
    cause = f"{culprits} can take the signal to zero, so the density falls only as σ^−{power:g}"
    if moment:
        raise ImproperPosteriorError(
            f"the posterior has no moment of order {moment:g}: {cause}. Use quantiles"
        )
    raise ImproperPosteriorError(
        f"the posterior is improper under the {prior} prior: {cause} and any limit would be set "
        "by a cutoff. Use the correlated prior, or a prior on the acceptance that vanishes at "
        "zero (log-normal, or gamma narrower than 100 %)"
    )


def _cheapest_cover(
    covers: set[frozenset[str]], cost: dict[str, float], enough: float
) -> tuple[float, list[str]]:
    """The least Σ cost·t with Σ t ≥ 1 over each cover, or any lower bound above `enough`."""
    at_least, taken = 0.0, set[str]()
    for cover in sorted(covers, key=lambda cover: (len(cover), sorted(cover))):
        if not cover & taken:
            at_least, taken = at_least + min(cost[name] for name in cover), taken | cover
    # The usual cases need no linear program, whose import takes half a second.
    common = sorted(name for name in frozenset.intersection(*covers) if cost[name] <= at_least)
    if at_least > enough or common:
        return at_least, common[:1]
    from scipy.optimize import linprog

    names = sorted(taken.union(*covers))
    matrix = -np.array([[name in cover for name in names] for cover in covers], float)
    cheapest = linprog([cost[name] for name in names], matrix, -np.ones(len(covers)))
    return cheapest.fun, [name for name, t in zip(names, cheapest.x, strict=True) if t > 1e-9]


def _without_flat_directions(model: Model, entries: list[_Entry]) -> Model:
    """Refuse free factors that σ cannot be told from; tame those that only trade with others."""
    free = {p.name: p for p in model.sampled if p.free}
    if not free:
        return model
    touched = [(entry, (entry.factors | entry.formulas) & free.keys()) for entry in entries]
    on_background = set().union(*(names for entry, names in touched if not entry.signal))
    on_signal = [names for entry, names in touched if entry.signal]
    for name in sorted(set().union(*on_signal) - on_background):
        if all(name in names for names in on_signal) or not free[name].prior.proper:
            raise _degenerate_with_signal(model, [name])
    acting = set().union(*(names for _, names in touched))
    idle = [name for name in free if name not in acting and not _shifts_yields(model, name)]
    poi = model.poi.name
    in_formulas = set().union(*(entry.formulas for entry in entries))
    products = {
        frozenset((e.factors & free.keys()) - in_formulas) | ({poi} if e.signal else set())
        for e in entries
    }
    names, directions = _null_space(products)
    if poi in names and np.abs(directions[names.index(poi)]).max(initial=0) > 1e-6:
        partners = np.abs(directions @ directions[names.index(poi)]) > 1e-6
        raise _degenerate_with_signal(
            model, [n for n, p in zip(names, partners, strict=True) if p and n != poi]
        )
    unbounded = {name for name, parameter in free.items() if not parameter.prior.proper}
    names, directions = _null_space({product & unbounded for product in products})
    model = model.freeze(*idle)
    if not directions.size:
        return model
    moving = [n for n, row in zip(names, directions, strict=True) if np.abs(row).max() > 1e-6]
    listed = ", ".join(moving[:6]) + (", …" if len(moving) > 6 else "")
    note = f"only products of the free factors {listed} are measured; "
    if np.abs(directions.sum(axis=0)).max() < 1e-6:
        # The flat measure is constant along these directions, so they factor out exactly.
        from scipy.linalg import qr

        pivots = qr(directions.T, pivoting=True)[2][: directions.shape[1]]
        model = model.freeze(*(names[i] for i in pivots))
        note += "the rest does not affect σ and is held fixed"
    else:
        model = model.with_priors({name: _boxed(free[name]) for name in moving})
        note += "the answer is the limit of one common, large upper bound on them"
    return model.annotated(notes=(*model.notes, note))


def _boxed(parameter: Parameter) -> Prior:
    assert isinstance(parameter.prior, Free)
    size = _DEGENERATE_RANGE * (abs(parameter.start) or 1.0)
    return dataclasses.replace(parameter.prior, lower=max(parameter.prior.lower, -size), upper=size)


def _shifts_yields(model: Model, name: str) -> bool:
    """Whether a parameter acts in any way other than as a plain factor."""
    modifiers = (m for _, sample in model.samples() for m in sample.modifiers)
    others = (m for m in modifiers if not is_proportional(m) and not isinstance(m, PerBin))
    return any(p.name == name for modifier in others for p in parameters_of(modifier))


def _null_space(products: set[frozenset[str]]) -> tuple[list[str], Array]:
    """Rescalings of the factors, as columns in log space, that change none of the products."""
    while pinned := {name for product in products if len(product) == 1 for name in product}:
        products = {product - pinned for product in products}
    names = sorted(set().union(*products))
    if not names:
        return [], np.zeros((0, 0))
    matrix = np.array([[name in product for name in names] for product in products], float)
    values, vectors = np.linalg.eigh(matrix.T @ matrix)
    return names, vectors[:, values < 1e-9]


def _degenerate_with_signal(model: Model, names: list[str]) -> ImproperPosteriorError:
    return ImproperPosteriorError(
        f"the free factor {', '.join(map(repr, names))} multiplies the signal and no other data "
        f"measure it, so only its product with {model.poi.name!r} is measured. Fix it "
        f"(--freeze {names[0]}, or model.freeze) or give it a prior (model.with_priors)"
    )

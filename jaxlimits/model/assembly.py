"""Turns channels and samples into the arrays of `Yields`.

The structure does not depend on the numbers, so JAX can trace through it.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxlimits.errors import JaxlimitsError
from jaxlimits.model.channels import Channel, Sample
from jaxlimits.model.modifiers import BinShift, Factor, Formula, LnN, NormSys, PerBin, Shape
from jaxlimits.model.space import ZERO
from jaxlimits.model.table import Table, padded
from jaxlimits.model.yields import Features, Pooling, Product, Yields
from jaxlimits.numerics.arrays import Array, namespace, scatter
from jaxlimits.numerics.special import smooth_step

_POWERS = np.arange(6, 0, -1)
# Value, slope and curvature of x⁶ … x¹ at +1 and at −1.
_CONTACT = np.array(
    [
        rate * end ** (_POWERS - order)
        for end in (1.0, -1.0)
        for order, rate in enumerate((np.ones(6), _POWERS, _POWERS * (_POWERS - 1)))
    ]
)
_PROBES = np.linspace(-1, 1, 21)[1:-1]
_BUBBLES = np.stack([_PROBES, _PROBES**2], axis=1) * (1 - _PROBES[:, None] ** 2) ** 3


def normsys_polynomial(up: Array, down: Array) -> Array:
    """Coefficients of x⁶ … x⁰ that meet up^x at +1 and down^−x at −1 to second order."""
    xp = namespace(up, down)
    rise, fall = xp.log(up), xp.log(down)
    ends = [up - 1, up * rise, up * rise**2, down - 1, -down * fall, down * fall**2]
    return xp.concatenate([np.linalg.inv(_CONTACT) @ xp.stack(ends), xp.ones((1, len(up)))])


def _bubble_fit(up: Array, down: Array) -> tuple[Array, Array]:
    """Two terms that bring a smooth step close to ln normsys, and the largest misfit."""
    values = np.vander(_PROBES, 7) @ normsys_polynomial(up, down)
    smooth = np.outer(_PROBES, np.log(up / down) / 2)
    smooth += np.outer(_PROBES * smooth_step(_PROBES), np.log(up * down) / 2)
    residual = np.log(np.maximum(values, 1e-30)) - smooth
    fit = np.linalg.pinv(_BUBBLES) @ residual
    return fit, np.abs(residual - _BUBBLES @ fit).max(axis=0, initial=0)


def hard_normsys(samples: Sequence[Sample]) -> Array:
    """For each NormSys in turn, whether a draft's fit would be off by more than the counts hide."""
    events = [np.abs(sample.yields).sum() for sample in samples]
    uses = [
        (n, m.up, m.down)
        for n, s in zip(events, samples, strict=True)
        for m in s.modifiers
        if isinstance(m, NormSys)
    ]
    size, up, down = np.array(uses, float).reshape(-1, 3).T
    return _bubble_fit(up, down)[1] * np.sqrt(size + 1) >= 0.05


def _join(pieces: Sequence[Array]) -> Array:
    return namespace(*pieces).concatenate(pieces)


def _gather(values: Sequence[Array]) -> Array:
    return namespace(*values).array(values)


class _Slots:
    """Collects (row, parameter, polynomial) triples for a `Product`."""

    def __init__(self, height: int) -> None:
        self.height = height
        self.parts: list[tuple[Array, Array, Array]] = []

    def add(self, row: Any, index: Any, coefficients: Array) -> None:
        if len(row):
            self.parts.append((np.asarray(row), np.asarray(index), coefficients))

    def product(self, unused: float = 1.0) -> Product | None:
        if not self.parts:
            return None
        row, index = (np.concatenate([part[i] for part in self.parts]) for i in (0, 1))
        values = _join([part[2].T for part in self.parts])
        order = np.argsort(row, kind="stable")
        slot = np.empty_like(row)
        slot[order] = np.arange(len(row)) - np.searchsorted(row[order], row[order])
        indices = np.zeros((padded(slot.max() + 1), self.height), np.int32)
        indices[slot, row] = index
        blank = np.zeros((*indices.shape, values.shape[1]))
        blank[..., -1] = unused
        blank[slot, row] = 0
        coefficients = blank + scatter(blank.shape, (slot, row), values)
        return Product(indices, coefficients.transpose(0, 2, 1))


class _Assembler:
    def __init__(self, samples: Sequence[Sample], row: dict[str, int], size: int) -> None:
        self.samples, self.row, self.size = samples, row, size
        self.starts = np.cumsum([0] + [sample.yields.size for sample in samples])
        self.features: dict[tuple[str, int, float], int] = {("linear", row[ZERO], 0.0): 0}
        self.log_terms: list[tuple[Array, Array, Array]] = []
        self.shift_terms: list[tuple[Array, Array, Array]] = []
        self.normsys, self.factors = _Slots(len(samples)), _Slots(len(samples))
        self.bin_factors, self.bin_shifts = _Slots(self.starts[-1]), _Slots(self.starts[-1])
        self.logarithms = _Slots(0)
        self.formulas: dict[Any, int] = {}

    def feature(self, kind: str, index: Any, steepness: float = 0.0) -> Array:
        known = self.features
        keys = ((kind, i, steepness) for i in np.asarray(index).tolist())
        return np.array([known.setdefault(key, len(known)) for key in keys], int)

    def uses(self, kind: type) -> list[tuple[int, Any]]:
        return [(i, m) for i, s in enumerate(self.samples) for m in s.modifiers if type(m) is kind]

    def columns(self, uses: list[tuple[int, Any]], *keys: str) -> list[Array]:
        """The samples, the rows of x, and the named numbers of some modifiers."""
        index = np.array([self.row[m.parameter.name] for _, m in uses], int)
        numbers = (_gather([getattr(m, key) for _, m in uses]) for key in keys)
        return [np.array([i for i, _ in uses], int), index, *numbers]

    def add_factors(self) -> None:
        sample, index, slope, offset = self.columns(self.uses(Factor), "slope", "offset")
        self.factors.add(sample, index, _gather([slope, offset]))
        for i, formula in self.uses(Formula):
            self.factors.add([i], [self.formula_row(formula)], np.array([[1.0], [0.0]]))

    def formula_row(self, formula: Formula) -> int:
        arguments = tuple(
            self.formula_row(a) if isinstance(a, Formula) else self.row[a.name]
            for a in formula.arguments
        )
        key = (formula.expression, arguments)
        return self.formulas.setdefault(key, self.size + len(self.formulas))

    def add_lnn(self) -> None:
        uses = self.uses(LnN)
        sample, index, up = self.columns([use for use in uses if use[1].down is None], "up")
        self.log_terms.append((sample, self.feature("linear", index), namespace(up).log(up)))
        asymmetric = [use for use in uses if use[1].down is not None]
        sample, index, up, down = self.columns(asymmetric, "up", "down")
        self.add_smooth_logs(sample, index, up, down, steepness=2.0)

    def add_smooth_logs(
        self, sample: Array, index: Array, up: Array, down: Array, steepness: float
    ) -> None:
        log = namespace(up, down).log
        self.log_terms += [
            (sample, self.feature("linear", index), log(up / down) / 2),
            (sample, self.feature("smooth", index, steepness), log(up * down) / 2),
        ]

    def add_normsys(self, hard: Array) -> None:
        columns, draft = self.columns(self.uses(NormSys), "up", "down"), hard is not None
        if draft:
            self.approximate_normsys(*(column[~hard] for column in columns))
            columns = [column[hard] for column in columns]
        sample, index, up, down = columns
        log = namespace(up, down).log
        if draft and len(sample):
            # As features they cost one row each, where a product would pad every sample.
            own, self.logarithms = np.arange(len(sample)), _Slots(padded(len(sample)))
            self.logarithms.add(own, index, normsys_polynomial(up, down))
            self.log_terms.append((sample, self.feature("logarithm", own), np.ones(len(own))))
        else:
            self.normsys.add(sample, index, normsys_polynomial(up, down))
        self.log_terms += [
            (sample, self.feature("tail", index), log(up / down) / 2),
            (sample, self.feature("absolute tail", index), log(up * down) / 2),
        ]

    def approximate_normsys(self, sample: Array, index: Array, up: Array, down: Array) -> None:
        fit = _bubble_fit(up, down)[0]
        self.add_smooth_logs(sample, index, up, down, steepness=1.0)
        self.log_terms += [
            (sample, self.feature("bubble", index), fit[0]),
            (sample, self.feature("even bubble", index), fit[1]),
        ]

    def add_shapes(self) -> None:
        for i, shape in self.uses(Shape):
            sample, index = self.samples[i], [self.row[shape.parameter.name]]
            entries = np.arange(self.starts[i], self.starts[i + 1])
            up = _departure(sample, shape.up)
            down = -up if shape.down is None else _departure(sample, shape.down)
            linear = self.feature("linear", index).repeat(len(entries))
            self.shift_terms.append((entries, linear, (up - down) * (shape.scale / 2)))
            if shape.down is not None:
                smooth = self.feature("smooth", index, shape.scale / shape.smoothing)
                even = (up + down) * (shape.scale / 2)
                self.shift_terms.append((entries, smooth.repeat(len(entries)), even))

    def add_per_bin(self) -> None:
        for kind, key, slots in (
            (PerBin, "slope", self.bin_factors),
            (BinShift, "size", self.bin_shifts),
        ):
            uses = self.uses(kind)
            if kind is BinShift and len(uses) != len({i for i, _ in uses}):
                raise JaxlimitsError("a sample can have only one BinShift")
            for i, modifier in uses:
                used = np.array([j for j, p in enumerate(modifier.parameters) if p], int)
                index = [self.row[p.name] for p in modifier.parameters if p]
                slope = (getattr(modifier, key) * np.ones(len(modifier.parameters)))[used]
                slots.add(self.starts[i] + used, index, _gather([slope, 0 * slope]))

    def finish_features(self) -> tuple[Features, Array]:
        """The features, grouped by kind, and the row at which each one ends up."""
        kinds = ("linear", "smooth", "tail", "absolute tail", "bubble", "even bubble", "logarithm")
        position, offset = np.zeros(len(self.features), int), 0
        tables = {}
        for kind in kinds:
            keys = sorted(key for key in self.features if key[0] == kind)
            position[[self.features[key] for key in keys]] = offset + np.arange(len(keys))
            blanks = [(kind, self.row[ZERO], 1.0)] * (padded(len(keys)) - len(keys))
            tables[kind] = keys + blanks
            offset += len(tables[kind])
        linear, smooth, tails, bubbles = (
            np.array([key[1] for key in tables[kind]], np.int32)
            for kind in ("linear", "smooth", "tail", "bubble")
        )
        steepness = np.array([key[2] for key in tables["smooth"]], float)
        return Features(
            linear, smooth, steepness, tails, bubbles, self.logarithms.product()
        ), position


def _departure(sample: Sample, template: Array) -> Array:
    if not sample.morphing.logarithmic:
        return template - sample.yields
    xp = namespace(template, sample.yields)
    filled = (template > 0) & (sample.yields > 0)
    return xp.log(xp.where(filled, template, 1) / xp.where(filled, sample.yields, 1))


def _table(height: int, terms: list[tuple[Array, Array, Array]], position: Array) -> Table | None:
    terms = [term for term in terms if len(term[0])]
    if not terms:
        return None
    row, feature, values = (_join([term[i] for term in terms]) for i in range(3))
    return Table.from_entries(height, row, position[feature], values)


def assemble(
    channels: Sequence[Channel], row: dict[str, int], size: int, poi: str, hard: Array = None
) -> Yields:
    """The yields as a function of an array of `size` values, named by `row`.

    Given `hard`, it is a draft: in float32, with every other NormSys replaced by a fit. A draft
    has cheaper gradients, and may steer a sampler whose points the exact model then weights.
    """
    samples = [sample for channel in channels for sample in channel.samples]
    parts = _Assembler(samples, row, size)
    parts.add_factors()
    parts.add_lnn()
    parts.add_normsys(hard)
    parts.add_shapes()
    parts.add_per_bin()
    features, position = parts.finish_features()
    edges = np.cumsum([0] + [channel.observed.size for channel in channels])
    destinations = [
        np.arange(start, stop) + (0 if sample.scales_with(poi) else edges[-1])
        for channel, start, stop in zip(channels, edges, edges[1:], strict=False)
        for sample in channel.samples
    ]
    owner = np.repeat(np.arange(len(samples), dtype=np.int32), np.diff(parts.starts))
    logarithmic = np.array([sample.morphing.logarithmic for sample in samples])
    floors = np.array([sample.morphing.floor for sample in samples])
    totals = np.array([sample.morphing.total for sample in samples], float)
    yields = Yields(
        nominal=_join([sample.yields for sample in samples]),
        sample=owner,
        destination=np.concatenate(destinations).astype(np.int32),
        features=features,
        log_factors=_table(len(samples), parts.log_terms, position),
        normsys=parts.normsys.product(),
        factors=parts.factors.product(),
        shifts=_table(len(owner), parts.shift_terms, position),
        logarithmic=logarithmic[owner] if logarithmic.any() else None,
        floor=floors[owner] if floors.max() > -math.inf else None,
        template_total=totals if np.isfinite(totals).any() else None,
        bin_factors=parts.bin_factors.product(),
        bin_shifts=parts.bin_shifts.product(unused=0.0),
        pooling=_pooling(channels, row),
        bins=int(edges[-1]),
        samples=len(samples),
        formulas=tuple(parts.formulas),
    )
    return yields if hard is None else jax.tree.map(_single, yields)


def _single(leaf: Array) -> Array:
    return leaf.astype(np.float32) if leaf.dtype == np.float64 else leaf


def _pooling(channels: Sequence[Channel], row: dict[str, int]) -> Pooling | None:
    if not any(any(channel.pooled) for channel in channels):
        return None
    errors = [
        np.zeros(sample.yields.size) if sample.errors is None else sample.errors
        for channel in channels
        for sample in channel.samples
    ]
    index = [
        row[parameter.name if parameter else ZERO]
        for channel in channels
        for parameter in channel.pooled or [None] * channel.observed.size
    ]
    return Pooling(_join(errors), np.array(index, np.int32))

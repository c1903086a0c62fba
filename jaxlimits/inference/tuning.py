"""Fitting the proposal to the optimal density of eq. 5.10, g ∝ p(θ)·|F(θ) − α|."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlimits.inference.proposal import MAX_DOF, MIN_DOF, Proposal
from jaxlimits.numerics.arrays import Array, matmul
from jaxlimits.numerics.devices import program

STEPS = 30
_POINTS = 2048  # in each of the training and validation sets
# g is softened to p·√((F − α)² + ε²), with ε this share of the r.m.s. of F − α. Its zero would
# give other levels and priors unbounded weights.
_SOFTENING = 0.2

Pair = tuple[Array, Array]


class Training(NamedTuple):
    """Weighted draws from the posterior. Those of different folds are independent."""

    position: Array
    weight: Array
    log_density: Array  # of the posterior, up to a constant
    residual: Array  # (F − α)/√(α(1 − α)) for each level
    fold: Array  # 0 to 3

    def softened(self) -> tuple[Array, Array]:
        """The softened |F − α|, and the share of it in the upper lobe."""
        square = (self.residual**2).sum(axis=0)
        floor = max(_SOFTENING**2 * (self.weight @ square) - square.min(), 1e-12)
        size = np.sqrt(square + floor)
        signed = self.residual[np.argmax(self.residual**2 @ self.weight)]
        return size, (1 - signed / size) / 2

    def thinned(self, generator: np.random.Generator) -> tuple["Training", Array]:
        """The draws whose terms are large, with a reweighted few of the rest; and their indices."""
        term = self.weight * self.softened()[0]
        chance = np.minimum(3 * _POINTS * (term / term.sum() + 0.3 * self.weight), 1)
        kept = np.flatnonzero(generator.random(len(term)) < chance)
        few = Training(*(array[..., kept] for array in self))
        weight = few.weight / chance[kept]
        return few._replace(weight=weight / weight.sum()), kept


def _spread(offset: Array, weight: Array, fold: Array) -> Array:
    """A covariance whose axes come from three folds and whose lengths come from the fourth.

    Noise then shrinks toward the identity, however few and unequal the weights are.
    """
    scaled = offset * np.sqrt(weight)
    moments = np.stack([scaled[:, fold == k] @ scaled[:, fold == k].T for k in range(4)])
    spread = np.zeros_like(moments[0])
    for held_out in moments:
        axes = np.linalg.eigh(moments.sum(axis=0) - held_out)[1]
        spread += (axes * np.einsum("ij,ij->j", axes, held_out @ axes)) @ axes.T
    return spread / weight.sum()


def matched(training: Training, basis: Array, dof: float) -> Proposal:
    """Each component with the mean and covariance of its lobe. `basis` roughly whitens them."""
    size, upper = training.softened()
    whitened = np.linalg.inv(basis) @ training.position
    dimension = len(basis)
    locations, factors = [], []
    for share in (1 - upper, upper):
        weight = training.weight * size * share
        weight /= weight.sum()
        centre = whitened @ weight
        spread = _spread(whitened - centre[:, None], weight, training.fold)
        # With few effective draws for the dimension, trust the basis instead.
        doubt = 1 / (1 + 1 / (weight @ weight) / 10)
        values, axes = np.linalg.eigh((1 - doubt) * spread + doubt * np.eye(dimension))
        locations.append(basis @ centre)
        factors.append(basis @ axes * np.sqrt(np.maximum(values, 1e-3) * (dof - 1) / dof))
    return Proposal.of(np.array(locations), np.array(factors), np.full(2, dof))


def tuned(
    proposal: Proposal, training: Training, generator: np.random.Generator
) -> tuple[Proposal, Array]:
    """Lower the variance of eq. 5.9 by Adam on location, scale and degrees of freedom.

    Also returns the held-out variance at each step, relative to the start. The best step wins.
    """
    alive = training.weight > 0
    log_term = (
        np.log(training.softened()[0][alive] ** 2 * training.weight[alive])
        + training.log_density[alive]
    )
    position, fold = training.position[:, alive], training.fold[alive]
    log_share = (log_term - proposal.log_density(position)) / 2
    sets = []
    for members in (np.flatnonzero(fold % 2 == 0), np.flatnonzero(fold % 2 == 1)):
        if len(members) < 16:
            return proposal, np.ones(1)
        # A fixed number of points, drawn by importance, lets one compiled program serve any sample.
        cumulative = np.cumsum(np.exp(log_share[members] - log_share[members].max()))
        ticks = (np.arange(_POINTS) + generator.random()) / _POINTS
        sets.append(members[np.searchsorted(cumulative, ticks * cumulative[-1])])
    chosen = np.concatenate(sets)
    log_term = log_term[chosen] - log_share[chosen]
    standard = np.stack([proposal.standardised(position[:, chosen], i) for i in (0, 1)])
    log_volume = np.linalg.slogdet(proposal.factor)[1]
    arguments = (
        standard,
        log_term - log_term.mean(),
        log_volume - log_volume.mean(),
        np.log(proposal.dof),
    )
    path, losses = jax.device_get(_descend(*(a.astype(np.float32) for a in arguments)))
    losses = np.nan_to_num(losses, nan=np.inf).astype(float)
    shift, log_scale, log_dof = _parts(path[np.argmin(losses)].astype(float))
    location = proposal.location + np.einsum("cij,cj->ci", proposal.factor, shift)
    factor = proposal.factor * np.exp(log_scale)[:, None, :]
    dof = np.clip(np.exp(log_dof), MIN_DOF, MAX_DOF)
    return Proposal.of(location, factor, dof), np.exp(losses - losses[0])


def rehearse(size: int) -> None:
    """Compile the descent for this dimension."""
    shapes = (2, size, 2 * _POINTS), 2 * _POINTS, 2, 2
    _descend(*(np.ones(shape, np.float32) for shape in shapes))


def _log_gamma(x: Array) -> Array:
    """Stirling's series, which compiles far faster than lgamma and its derivative."""
    return (x - 0.5) * jnp.log(x) - x + 1 / (12 * x)


def _parts(parameters: Array) -> tuple[Array, Array, Array]:
    """Each component's shift, log scales and log degrees of freedom. One array compiles faster."""
    size = parameters.shape[1] // 2
    return parameters[:, :size], parameters[:, size:-1], parameters[:, -1]


@program
def _descend(
    standard: Array, log_term: Array, log_volume: Array, log_dof: Array
) -> tuple[Array, Array]:
    import optax

    size = standard.shape[1]
    powers = jnp.concatenate([standard * standard, standard], axis=1)

    def losses(parameters: Array) -> tuple[Array, Array]:
        shift, log_scale, log_dof = _parts(parameters)
        precision = jnp.exp(-2 * log_scale)
        coefficients = jnp.concatenate([precision, -2 * precision * shift], axis=1)
        radii = jnp.stack([matmul(coefficients[i], powers[i]) for i in (0, 1)])
        radii += (precision * shift * shift).sum(axis=1, keepdims=True)
        dof = jnp.clip(jnp.exp(log_dof), MIN_DOF, MAX_DOF)
        constant = _log_gamma((dof + size) / 2) - _log_gamma(dof / 2) - size / 2 * jnp.log(dof)
        constant -= log_volume + log_scale.sum(axis=1)
        log_g = constant[:, None] - ((dof + size) / 2)[:, None] * jnp.log1p(radii / dof[:, None])
        variance = jax.nn.logsumexp((log_term - jnp.logaddexp(*log_g)).reshape(2, -1), axis=1)
        return variance[0], variance[1]

    # A large eps keeps Adam from amplifying the axes whose gradient is only noise.
    optimiser = optax.adam(0.04, b1=0.6, eps=0.1)

    def step(state: Pair, _: None) -> tuple[Pair, Pair]:
        parameters, moments = state
        gradient, held_out = jax.grad(losses, has_aux=True)(parameters)
        updates, moments = optimiser.update(gradient, moments)
        return (optax.apply_updates(parameters, updates), moments), (parameters, held_out)

    start = jnp.pad(log_dof[:, None], ((0, 0), (2 * size, 0)))
    return jax.lax.scan(step, (start, optimiser.init(start)), None, length=STEPS)[1]

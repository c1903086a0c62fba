"""Other ways to the same limit: NumPyro's NUTS, and BlackJAX's HMC step."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bench import models


class Chain(NamedTuple):
    limit: float
    error: float
    seconds: float  # of sampling alone, without compilation and warm-up

    @property
    def time_to_precision(self):
        """T, extrapolated to 0.1 %."""
        return self.seconds * (self.error / self.limit / 0.001) ** 2


def quantile(draws, weights=None, level=0.95):
    """A quantile of [chain, draw] values, with its error from the effective sample size."""
    from numpyro.diagnostics import effective_sample_size

    weights = np.ones_like(draws) if weights is None else weights / weights.mean()

    def at(p):
        return np.quantile(
            draws.ravel(), np.clip(p, 0, 1), weights=weights.ravel(), method="inverted_cdf"
        )

    terms = weights * ((draws <= at(level)) - level)
    spread = terms.std() / np.sqrt(min(effective_sample_size(terms), terms.size))
    return float(at(level)), float(spread * (at(level + 0.02) - at(level - 0.02)) / 0.04)


def _pyhf_density(name):
    """pyhf's own JAX model, with the ranges that the file means."""
    import jsonpatch
    import pyhf

    pyhf.set_backend("jax", precision="64b")
    path, chosen = models.options(name)
    source = json.loads(path.read_text())
    if "patch" in chosen:
        patch = json.loads(chosen["patch"].read_text())
        source = (
            pyhf.PatchSet(patch).apply(source, chosen["point"])
            if "point" in chosen
            else jsonpatch.apply_patch(source, patch)
        )
    workspace = pyhf.Workspace(source, validate=False)
    model = workspace.model(validate=False)
    data, start = jnp.array(workspace.data(model)), jnp.array(model.config.suggested_init())
    position = {name: i for i, name in enumerate(model.config.par_names)}

    def log_density(values):
        index = np.array([position[name] for name in values])
        return model.logpdf(start.at[index].set(jnp.stack(list(values.values()))), data)[0]

    return log_density


def nuts(name, seconds, warm_up=150, seed=0):
    """NumPyro's NUTS under the flat prior; returns a `Chain` for it and for the correlated one.

    It gets every help short of our sampler: bounded coordinates, starts inside the posterior, and
    a dense mass matrix from the posterior's covariance. Its warm-up is not counted.
    """
    from numpyro.distributions import biject_to, constraints
    from numpyro.infer.hmc import hmc

    import jaxlimits as jl

    found = jl.posterior(models.load(name), prior=models.prior(name), seed=seed)
    model = found.model
    density = _pyhf_density(name) if name in models.WORKSPACES else model.log_density
    names = [model.poi.name, *(p.name for p in model.sampled)]
    lower, upper = np.array(
        [(0, np.inf)] + [(p.prior.lower, p.prior.upper) for p in model.sampled]
    ).T
    draws = np.array([values[0] for values in found.draws(4000).values()])
    # A range far wider than the posterior costs nothing, and lets one transform serve all.
    lower = np.maximum(lower, draws.min(axis=1) - 30 * np.ptp(draws, axis=1))
    upper = np.minimum(upper, draws.max(axis=1) + 30 * np.ptp(draws, axis=1))
    transform = biject_to(constraints.interval(lower, upper))
    free = np.asarray(
        transform.inv(
            np.clip(draws.T, lower + 1e-12 * (upper - lower), upper - 1e-12 * (upper - lower))
        )
    )
    centre, factor = np.median(free, axis=0), np.linalg.cholesky(np.cov(free.T))

    def values(y):
        return transform(centre + factor @ y)

    def potential(y):
        x = values(y)
        jacobian = transform.log_abs_det_jacobian(centre + factor @ y, x).sum()
        return -jnp.nan_to_num(
            density(dict(zip(names, x, strict=True))) + jacobian, nan=-jnp.inf, neginf=-jnp.inf
        )

    initialise, step = hmc(potential, algo="NUTS")
    count = 2 if jax.default_backend() == "cpu" else 512
    starts = np.linalg.solve(factor, (free[:count] - centre).T).T
    keys = jax.random.split(jax.random.key(seed), count)
    options = {"adapt_mass_matrix": False, "step_size": 0.2, "max_tree_depth": 8}

    def block(state):
        return jax.lax.scan(lambda s, _: (step(s), values(s.z)), state, None, length=25)

    if count > 2:
        states = [
            jax.vmap(lambda y, key: initialise(y, warm_up, rng_key=key, **options))(starts, keys)
        ]
        advance = jax.jit(jax.vmap(block))
    else:
        # One chain on each core, which beats vectorising NUTS on a CPU.
        states = [
            initialise(y, warm_up, rng_key=key, **options)
            for y, key in zip(starts, keys, strict=True)
        ]
        advance = jax.jit(block)

    def run(state):
        kept = []
        with jax.enable_x64(True):
            for _ in range(warm_up // 25):
                state = jax.block_until_ready(advance(state)[0])
            begun = time.perf_counter()
            while time.perf_counter() - begun < seconds or len(kept) < 4:
                state, x = advance(state)
                kept.append(np.asarray(x).reshape(-1, 25, len(names)))
        return np.concatenate(kept, axis=1), (time.perf_counter() - begun) / len(kept) / 25

    jax.block_until_ready(advance(states[0]))
    with ThreadPoolExecutor(len(states)) as pool:
        runs = list(pool.map(run, states))
    length = min(x.shape[1] for x, _ in runs)
    x = np.concatenate([x[:, :length] for x, _ in runs])
    spent = length * np.mean([pace for _, pace in runs])
    flat = Chain(*quantile(x[..., 0]), spent)
    if not model.likelihood.linear:
        return flat, None
    vectors = np.repeat(model.vector({})[:, None], x[..., 0].size, axis=1)
    vectors[[model.rows[name] for name in names]] = x.reshape(-1, len(names)).T
    vectors[-1] = 1
    signal = jax.jit(lambda yields, x: yields(x).signal.sum(axis=0))
    acceptance = np.asarray(signal(model.likelihood.yields, vectors))
    return flat, Chain(*quantile(x[..., 0], np.maximum(acceptance, 0).reshape(x.shape[:2])), spent)


def hmc_steps(name):
    """Microseconds for one leapfrog step of one chain: BlackJAX's vmapped kernel, then ours."""
    import blackjax

    import jaxlimits as jl
    from bench.timing import warm
    from jaxlimits.inference import chains, engine, problem, settings

    task, mode = engine.located(
        problem.Problem(models.load(name), jl.Correlated()).for_sampling([0.95], 0.005)
    )
    ours = chains.Chains(
        task, mode, np.array([0.95]), np.random.default_rng(0), settings.Clock(settings.Settings())
    )
    ours.warm_up()
    steps, dense = int(ours.tuning.steps), ours.tuning.whitening.dense
    draft = jax.device_get(task.draft)
    kernel = blackjax.hmc(
        lambda x: draft.log_joint(x[:, None])[0][0],
        float(ours.step_size),
        dense @ dense.T,
        steps,
    )
    state = jax.vmap(kernel.init)(ours.position.T)
    keys = jax.random.split(jax.random.key(0), (8, ours.count))
    theirs = jax.jit(
        lambda s: jax.lax.scan(lambda s, k: (jax.vmap(kernel.step)(k, s)[0], None), s, keys)[0]
    )
    per_step = 1e6 / ours.count
    return warm(lambda: jax.block_until_ready(theirs(state)), 9)[1] * per_step / (8 * steps), warm(
        ours.advance, 9
    )[1] * per_step / (10 * steps + 8)

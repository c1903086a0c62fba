"""Seeded Higgs-style combinations of any size, as pyhf workspaces."""

from typing import Any

import numpy as np


def _modifier(name: str, kind: str, data: Any = None) -> dict[str, Any]:
    return {"name": name, "type": kind, "data": data}


def _systematic(name, nominal, generator, shape):
    """A variation that is asymmetric, and one time in five is one-sided."""
    size = np.clip(generator.lognormal(np.log(0.02), 0.8), 0.002, 0.3) * generator.choice([-1, 1])
    down = (
        generator.choice([0.0, 1.0]) if generator.random() < 0.2 else -generator.uniform(0.6, 1.2)
    )
    if not shape:
        return _modifier(name, "normsys", {"hi": 1 + size, "lo": 1 + down * size})
    axis = np.linspace(-1, 1, len(nominal))
    trend = size * np.polyval(generator.normal(0, 0.6, 3), axis).clip(-2, 2)
    sides = {"hi_data": nominal * (1 + trend), "lo_data": nominal * (1 + down * trend)}
    return _modifier(name, "histosys", {key: side.tolist() for key, side in sides.items()})


def combination(
    bins: int = 1000, shared: int = 300, seed: int = 0, per_bin: bool = True
) -> dict[str, Any]:
    """Channels of ten bins, of which every fifth is a control region.

    There are `shared` nuisances, a few of them free normalisations, and one staterror parameter
    in each bin. A tenth of the systematics are common to all channels; each of the others
    belongs to a group of neighbouring channels, as in a combination of analyses.
    """
    generator = np.random.default_rng(seed)
    count = max(bins // 10, 2)
    free = min(max(count // 5, 1), max(shared // 40, 1))
    systematics = shared - free
    common = max(systematics // 10, 1)
    analyses = max(min(count // 5, systematics // 25), 1)
    is_shape = generator.random(systematics) < 0.4
    axis = np.linspace(0, 1, 10)
    channels, observations = [], []
    for index in range(count):
        name, control = f"channel{index:04d}", index % 5 == 1
        own = np.arange(common, systematics)[index * analyses // count :: analyses]
        size = generator.lognormal(np.log(1500 if control else 250), 0.8)
        templates = {
            "top": np.exp(-axis * generator.uniform(1, 4)) * (3 if control else 1),
            "v_jets": np.exp(-axis * generator.uniform(2, 6)),
            "diboson": 0.15 * np.exp(-axis * generator.uniform(0, 2)),
        }
        scale = size / sum(template.sum() for template in templates.values())
        templates = {sample: scale * template for sample, template in templates.items()}
        expected = sum(templates.values())
        if not control:
            peak = np.exp(-0.5 * ((axis - generator.uniform(0.5, 1)) / 0.2) ** 2)
            templates["signal"] = peak / peak.sum() * np.sqrt(size / count) * 1.5
        samples = []
        for sample, nominal in templates.items():
            acting = [
                *np.flatnonzero(generator.random(common) < 0.5),
                *own[generator.random(len(own)) < 0.5],
            ]
            modifiers = [
                _systematic(f"syst{j:04d}", nominal, generator, is_shape[j]) for j in acting
            ]
            if sample == "signal":
                modifiers += [_modifier("mu", "normfactor")]
            elif per_bin:
                modifiers += [
                    _modifier(f"stat_{name}", "staterror", (0.3 * np.sqrt(nominal)).tolist())
                ]
            if sample == "top":
                modifiers += [_modifier(f"norm{index * free // count}", "normfactor")]
            samples.append({"name": sample, "data": nominal.tolist(), "modifiers": modifiers})
        channels.append({"name": name, "samples": samples})
        observations.append({"name": name, "data": generator.poisson(expected).tolist()})
    measurement = {"name": "generated", "config": {"poi": "mu", "parameters": []}}
    return {
        "channels": channels,
        "observations": observations,
        "measurements": [measurement],
        "version": "1.0.0",
    }

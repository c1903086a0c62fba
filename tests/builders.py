"""Small workspaces and datacards for the tests."""

import numpy as np
import uproot

MU = {"name": "mu", "type": "normfactor", "data": None}


def modifier(name, kind, data=None):
    return {"name": name, "type": kind, "data": data}


def sample(name, data, *modifiers):
    return {"name": name, "data": np.atleast_1d(data).tolist(), "modifiers": list(modifiers)}


def workspace(channels, parameters=(), poi="mu"):
    """`channels` maps a name to its counts and then its samples."""
    return {
        "channels": [
            {"name": name, "samples": list(parts[1:])} for name, parts in channels.items()
        ],
        "observations": [
            {"name": name, "data": np.atleast_1d(parts[0]).tolist()}
            for name, parts in channels.items()
        ],
        "measurements": [{"name": "m", "config": {"poi": poi, "parameters": list(parameters)}}],
        "version": "1.0.0",
    }


def one_bin(n, b, signal=1.0, on_signal=(), on_background=(), parameters=()):
    samples = sample("s", signal, MU, *on_signal), sample("b", b, *on_background)
    return workspace({"sr": (n, *samples)}, parameters)


def counting_card(folder, n, b, *rows, signal=1.0):
    lines = [
        "bin c",
        f"observation {n}",
        "bin c c",
        "process s b",
        "process 0 1",
        f"rate {signal} {b}",
        *rows,
    ]
    path = folder / "card.txt"
    path.write_text("\n".join(lines) + "\n")
    return path


def shape_card(folder, histograms, *rows, observation=-1, rates="-1 -1"):
    """`histograms` maps names to contents, or to (contents, errors)."""
    import hist

    with uproot.recreate(folder / "shapes.root") as file:
        for name, contents in histograms.items():
            values, errors = (
                contents if isinstance(contents, tuple) else (contents, np.sqrt(np.abs(contents)))
            )
            histogram = hist.Hist.new.Reg(len(values), 0, 1).Weight()
            histogram[...] = np.stack([values, np.square(errors)], axis=-1)
            file[name] = histogram
    lines = [
        "shapes * * shapes.root $PROCESS $PROCESS_$SYSTEMATIC",
        "bin c",
        f"observation {observation}",
    ]
    lines += ["bin c c", "process s b", "process 0 1", f"rate {rates}", *rows]
    (folder / "card.txt").write_text("\n".join(lines) + "\n")
    return folder / "card.txt"

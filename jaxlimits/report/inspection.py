"""What a model contains."""

from dataclasses import dataclass
from typing import Any

from jaxlimits.errors import JaxlimitsError
from jaxlimits.model.model import Model
from jaxlimits.results.base import Result, provenance
from jaxlimits.results.display import Table


@dataclass(frozen=True, kw_only=True, repr=False)
class Inspection(Result):
    """Yields are at the starting values and unit signal strength."""

    poi: str
    channels: tuple[dict[str, Any], ...]
    parameters: tuple[dict[str, Any], ...]
    groups: dict[str, Any]

    def records(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in channel.items() if k != "samples"} for channel in self.channels]

    def table(self) -> Table:
        rows: list[tuple[str, ...]] = []
        for c in self.channels:
            share = "–" if c["share"] is None else f"{c['share']:.1%}"
            rows.append(
                (
                    c["name"],
                    str(c["bins"]),
                    f"{c['observed']:.8g}",
                    f"{c['background']:.6g}",
                    f"{c['signal']:.6g}",
                    share,
                )
            )
            for sample in c["samples"]:
                amounts = ("", f"{sample['yield']:.6g}")[:: 1 if sample["signal"] else -1]
                rows.append((f"  {sample['name']}", "", "", *amounts, ""))
        header = ("channel", "bins", "observed", "background", "signal", "share of A_tot")
        return Table(f"Channels; the parameter of interest is {self.poi}", rows, header)

    def tables(self) -> list[Table]:
        rows = [(p["name"], p["prior"], f"{p['start']:.6g}", p["role"]) for p in self.parameters]
        groups = [(name, ", ".join(members)) for name, members in self.groups.items()]
        tables = [self.table(), Table("Parameters", rows, ("name", "prior", "start", "role"))]
        return tables + ([Table("Groups", groups)] if groups else [])


def inspect(model: Model) -> Inspection:
    """The channels, yields, each channel's share of A_tot (eq. 4.13) and each parameter's prior."""
    if not isinstance(model, Model):
        raise JaxlimitsError("only a binned model can be inspected")
    yields, channels = model.yields({model.poi.name: 1.0} if model.likelihood.linear else {}), []
    for channel in model.channels:
        samples: list[dict[str, Any]] = [
            {
                "name": s.name,
                "yield": float(yields[channel.name][s.name].sum()),
                "signal": s.scales_with(model.poi.name),
            }
            for s in channel.samples
        ]
        signal, background = (
            sum(s["yield"] for s in samples if s["signal"] is kind) for kind in (True, False)
        )
        counts = {"bins": channel.observed.size, "observed": float(channel.observed.sum())}
        channels.append(
            {
                "name": channel.name,
                **counts,
                "background": background,
                "signal": signal,
                "samples": samples,
            }
        )
    acceptance = sum(channel["signal"] for channel in channels)
    sampled = {p.name for p in model.sampled}
    parameters = [
        {
            "name": p.name,
            "prior": repr(p.prior),
            "start": float(p.start),
            "role": "fixed"
            if p.fixed
            else "no effect"
            if p.name not in sampled
            else "free"
            if p.free
            else "constrained",
        }
        for p in model.parameters.values()
    ]
    return Inspection(
        poi=model.poi.name,
        channels=tuple(
            c | {"share": c["signal"] / acceptance if acceptance > 0 else None} for c in channels
        ),
        parameters=tuple(parameters),
        groups={name: list(members) for name, members in model.groups.items()},
        notes=model.notes,
        provenance=provenance(model.sources),
    )

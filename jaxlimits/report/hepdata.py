"""A scan as a HEPData submission."""

import io
import os
import tarfile
from typing import Any

from jaxlimits.errors import JaxlimitsError, optional_module
from jaxlimits.results import atomic
from jaxlimits.results.display import percent
from jaxlimits.studies.scan_result import Scan


def export_hepdata(scan: Scan, path: str | os.PathLike[str], *, description: str = "") -> None:
    """Write the .tar.gz archive that HEPData takes, with one table of limits."""
    yaml = optional_module("yaml", "hepdata")
    if not isinstance(scan, Scan) or not scan.points:
        raise JaxlimitsError("a HEPData submission needs a scan with at least one point")
    if not os.fspath(path).endswith((".tar.gz", ".tgz")):
        raise JaxlimitsError(f"{path}: the name of a HEPData archive must end in .tar.gz")
    about = (
        f"Bayesian upper limits at {percent(scan.level)} credibility, with the {scan.prior} prior."
    )
    table = {
        "name": "Upper limits",
        "description": f"{description} {about}".strip(),
        "keywords": [
            {"name": "observables", "values": ["SIG"]},
            {"name": "phrases", "values": ["Limits"]},
        ],
        "data_file": "limits.yaml",
    }
    method = (
        "Method: L. Demortier, Objective Bayesian Upper Limits for Poisson Processes, CDF "
        "note 5928."
    )
    contents = {
        "submission.yaml": yaml.safe_dump_all(
            [{"comment": f"{about} {method}"}, table], allow_unicode=True
        ),
        "limits.yaml": yaml.safe_dump(_variables(scan), allow_unicode=True, sort_keys=False),
    }
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, text in contents.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text.encode())
            tar.addfile(entry, io.BytesIO(text.encode()))
    atomic.write(path, archive.getvalue())


def _variables(scan: Scan) -> dict[str, Any]:
    points = scan.points
    scales = [point.cross_section or 1.0 for point in points]
    absolute = points[0].cross_section is not None
    header = (
        {"name": "Cross section", "units": scan.unit} if absolute else {"name": "Signal strength"}
    )

    def column(kind: str, values: list[dict[str, Any]]) -> dict[str, Any]:
        qualifiers = [
            {"name": "Limit", "value": kind},
            {"name": "Credibility", "value": percent(scan.level)},
        ]
        return {"header": dict(header), "qualifiers": qualifiers, "values": values}

    def expected(bands: Any, scale: float) -> dict[str, Any]:
        if not bands:
            return {"value": "-"}
        shifts = [_rounded((band - bands[2]) * scale) for band in bands]
        errors = [
            {"label": f"{n} s.d.", "asymerror": {"minus": shifts[2 - n], "plus": shifts[2 + n]}}
            for n in (1, 2)
            if shifts[2 - n] or shifts[2 + n]
        ]
        return {"value": _rounded(bands[2] * scale)} | ({"errors": errors} if errors else {})

    columns = []
    pairs = list(zip(points, scales, strict=True))
    if any(point.limit for point in points):
        columns.append(
            column(
                "Observed", [{"value": _rounded(p.limit * s) if p.limit else "-"} for p, s in pairs]
            )
        )
    if any(point.bands for point in points):
        columns.append(column("Expected", [expected(p.bands, s) for p, s in pairs]))
    if absolute:
        columns.append(
            {
                "header": {**header, "name": "Theory cross section"},
                "values": [{"value": s} for s in scales],
            }
        )
    axes = {label: [p.values[label] for p in points] for label in scan.labels} or {
        "Point": [p.name for p in points]
    }
    return {
        "independent_variables": [
            {"header": {"name": name}, "values": [{"value": v} for v in values]}
            for name, values in axes.items()
        ],
        "dependent_variables": columns,
    }


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")

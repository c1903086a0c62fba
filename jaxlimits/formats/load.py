"""One entry point for every kind of model file."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlimits.errors import JaxlimitsError
from jaxlimits.formats import files, patches
from jaxlimits.formats.schema import Node
from jaxlimits.formats.workspace import read_workspace
from jaxlimits.model.model import Model

Document = files.PathLike | Mapping[str, Any] | Sequence[Any]


def load(
    path: files.PathLike | Mapping[str, Any],
    *,
    patch: Document | None = None,
    point: patches.Point | None = None,
    poi: str | None = None,
    measurement: str | None = None,
    mass: float | None = None,
    keywords: Mapping[str, str] | None = None,
) -> Model:
    """Read a pyhf workspace (a file, a dict or a pyhf.Workspace) or a Combine datacard.

    `patch` is a JSON patch, or a patchset from which `point` picks one by name or by values.
    `mass` and `keywords` replace $MASS and other $WORDs in a card.
    """
    source = None if isinstance(path, Mapping) else files.read(path)
    if source and not is_json(source):
        from jaxlimits.formats.datacard.build import read_datacard

        if any(option is not None for option in (patch, point, measurement)):
            raise JaxlimitsError(f"{source.path} is a datacard: it has no patches or measurements")
        return read_datacard(source, mass, poi, keywords or {})
    workspace, sources = _document(source or path, "workspace")
    if mass is not None or keywords:
        raise JaxlimitsError(f"{workspace.place} is a workspace: mass applies only to datacards")
    if patch is None:
        if point is not None:
            raise JaxlimitsError(f"the point {point!r} needs a patchset (--patch)")
        return read_workspace(workspace, poi, measurement).annotated(sources=sources)
    document, more = _document(patch, "patch")
    if isinstance(document.value, list):
        if point is not None:
            raise document.error(f"this is a single patch, with no point {point!r} to choose")
        chosen = patches.Patch("", {}, document)
    else:
        chosen = patches.choose(
            patches.read_patchset(document, workspace.value), point, document.place
        )
    return _patched(workspace, chosen, sources | more, poi, measurement)


def load_patchset(
    path: files.PathLike | Mapping[str, Any],
    patchset: Document,
    *,
    points: Sequence[patches.Point] | None = None,
    poi: str | None = None,
    measurement: str | None = None,
) -> dict[str, Model]:
    """The model of every point of a patchset, or of some `points`, by name."""
    workspace, sources = _document(path, "workspace")
    document, more = _document(patchset, "patch")
    if isinstance(document.value, list):
        raise document.error("this is a single patch, not a patchset")
    chosen = patches.read_patchset(document, workspace.value)
    if points is not None:
        chosen = [patches.choose(chosen, point, document.place) for point in points]
    return {p.name: _patched(workspace, p, sources | more, poi, measurement) for p in chosen}


def is_json(source: files.Source) -> bool:
    return ".json" in source.path.suffixes[-2:] or source.text.lstrip()[0] in "{["


def _document(given: Any, label: str) -> tuple[Node, dict[str, str]]:
    """A JSON document from a file or from memory, and its digest."""
    if isinstance(given, Mapping | list):
        try:
            text = json.dumps(given, default=lambda array: array.tolist())
        except (AttributeError, TypeError, ValueError, RecursionError) as error:
            raise JaxlimitsError(f"the {label} cannot be written as JSON: {error}") from None
        return Node(json.loads(text), label), {label: hashlib.sha256(text.encode()).hexdigest()}
    source = given if isinstance(given, files.Source) else files.read(given)
    return Node(source.json(), str(source.path)), {source.path.name: source.digest}


def _patched(
    workspace: Node,
    patch: patches.Patch,
    sources: dict[str, str],
    poi: str | None,
    measurement: str | None,
) -> Model:
    label = f"{workspace.place} patched with {patch.name or patch.operations.place}"
    model = read_workspace(Node(patch.apply(workspace.value), label), poi, measurement)
    return model.annotated(
        sources=sources | ({"point": patch.name} if patch.name else {}), coordinates=patch.values
    )

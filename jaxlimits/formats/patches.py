"""JSON patches (RFC 6902) and pyhf patchsets."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jsonpatch
import jsonpointer

from jaxlimits.errors import JaxlimitsError, unknown_name
from jaxlimits.formats.schema import Node

Point = str | Sequence[float | str]

# A patch that copies a part into itself doubles it, so a few dozen could fill any memory.
_MAX_COPIED_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Patch:
    name: str
    values: dict[str, float | str]  # by label, such as the masses of a signal point
    operations: Node

    def apply(self, workspace: Any) -> Any:
        patched = json.loads(json.dumps(workspace))
        copied = 0
        if not isinstance(self.operations.value, list):
            raise self.operations.error("expected a list of patch operations")
        for i, operation in enumerate(self.operations.value):
            step = Node(operation, f"operation {i}", self.operations).fields(("op", "path"), None)
            try:
                if operation["op"] == "copy":
                    copied += len(
                        json.dumps(jsonpointer.resolve_pointer(patched, step["from"].text()))
                    )
                    if copied > _MAX_COPIED_BYTES:
                        raise step.error(f"the patch copies over {_MAX_COPIED_BYTES >> 20} MiB")
                patched = jsonpatch.apply_patch(patched, json.loads(json.dumps([operation])), True)
            except (jsonpatch.JsonPatchException, jsonpointer.JsonPointerException) as error:
                cause = f"{error!s:.120}"
                raise step.error(f"cannot {operation['op']} {operation['path']}: {cause}") from None
            except (TypeError, KeyError, AttributeError):
                raise step.error(f"not a valid operation on {operation['path']}") from None
        return patched


def read_patchset(patchset: Node, workspace: Any) -> list[Patch]:
    """The patches of a patchset, once its digests show that it was made for this workspace."""
    patchset.fields(("metadata", "patches", "version"))
    metadata = patchset["metadata"].fields(("digests", "labels"), None)
    digests = metadata["digests"].fields((), ("sha256", "md5"))
    if not digests.value:
        raise digests.error("expected a sha256 or md5 digest")
    serialised = json.dumps(workspace, sort_keys=True, ensure_ascii=False).encode()
    for algorithm in digests.value:
        found = hashlib.new(algorithm, serialised, usedforsecurity=False).hexdigest()
        if found != digests[algorithm].text():
            raise digests.error(
                f"the patchset was made for another workspace: it needs {algorithm} "
                f"{digests.value[algorithm]}, and this one has {found}"
            )
    labels = [label.text() for label in metadata.each("labels", "label")]
    patches: dict[str, Patch] = {}
    for entry in patchset.each("patches", "patch"):
        about = entry.fields(("metadata", "patch"))["metadata"].fields(("name", "values"), None)
        name = about["name"].text()
        values = [
            v.value if isinstance(v.value, str) else v.number()
            for v in about.each("values", "value")
        ]
        if len(values) != len(labels):
            raise about.error(f"{len(values)} values for {len(labels)} labels")
        if name in patches:
            raise about.error(f"the name {name!r} appears twice")
        operations = Node(entry.value["patch"], f"patch {name!r}", patchset)
        patches[name] = Patch(name, dict(zip(labels, values, strict=True)), operations)
    return list(patches.values())


def choose(patches: Sequence[Patch], point: Point | None, where: str) -> Patch:
    """The patch with this name or these values, which may be written "700,250"."""
    if point is None and len(patches) == 1:
        return patches[0]
    if point is None:
        names = ", ".join(patch.name for patch in patches[:4])
        raise JaxlimitsError(
            f"{where} holds {len(patches)} points; choose one (--point): {names}, …"
        )
    parts = (
        point.split(",")
        if isinstance(point, str)
        else point
        if isinstance(point, Sequence)
        else [point]
    )
    wanted = [number_or_text(part) for part in parts]
    matches = [patch for patch in patches if patch.name == point] or [
        patch for patch in patches if list(map(number_or_text, patch.values.values())) == wanted
    ]
    if len(matches) > 1:
        raise JaxlimitsError(f"{where}: several points have the values {point}; choose by name")
    if not matches:
        raise unknown_name(f"point in {where}", point, [patch.name for patch in patches])
    return matches[0]


def number_or_text(value: float | str) -> float | str:
    try:
        return float(value)
    except (TypeError, ValueError):
        return str(value).strip()

"""The small files that go along with a volume in a batch. They appear in its transaction, just before it."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from poolcli.errors import OutputError, reading, writing
from poolcli.formats import registry
from poolcli.formats.table import FORMATS
from poolcli.plan.plan import Plan
from poolcli.run.sidecar_keys import Changes
from poolcli.storage.location import identity, is_empty_folder
from poolcli.storage.remote import AnyPath, Url
from poolcli.storage.upload import AnyTransaction

GRADIENTS = (".bval", ".bvec")
SUFFIXES = (".json", *GRADIENTS)


class SidecarFiles(NamedTuple):
    paths: Sequence[str] = ()
    """Those that describe an input. A later one overrules an earlier one of its kind."""
    are_shared: bool = False
    """An earlier output of the batch has the same stem, and its sidecars must stay."""
    spares_gradients: bool = False
    """Several outputs of the batch have its stem, and one of them has gradients."""


@dataclass
class Sidecars:
    """What becomes of an input's sidecars under one plan."""

    contents: dict[AnyPath, bytes] = field(default_factory=dict)
    stale: list[str] = field(default_factory=list)
    """The names of an earlier output's sidecars, which would describe this one wrongly."""
    dropped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusal: OutputError | None = None
    """Why the run may not begin."""

    @property
    def names(self) -> list[str]:
        return [path.name for path in self.contents]

    def noted_in(self, plan: Plan) -> Plan:
        """The plan, with what is left out as metadata of its input that no output keeps."""
        if not (self.dropped or self.warnings):
            return plan
        given, *others = plan.inputs
        return replace(plan, inputs=(given.with_unused(self.dropped, *self.warnings), *others))

    def check(self) -> None:
        if self.refusal:
            raise self.refusal

    def write(self, transaction: AnyTransaction, plan: Plan) -> bool:
        """Put them where the commit finds them. True if it is to replace or remove one."""
        for path, content in self.contents.items():
            with writing(path):
                transaction.pending.with_name(path.name).write_bytes(content)
        if (self.contents or self.stale) and is_empty_folder(output := plan.outputs[-1].path):
            with writing(output):
                os.rmdir(output)  # A commit of several names takes it for an earlier output.
        return plan.options.force and (bool(self.stale) or any(map(os.path.lexists, self.contents)))


class _Adapted(NamedTuple):
    """A sidecar as the output needs it."""

    content: bytes | None
    """None if any file of its name would describe the output wrongly."""
    dropped: Sequence[str] = ()
    warnings: Sequence[str] = ()


def plan_sidecars(files: SidecarFiles | None, plan: Plan) -> Sidecars:
    """It only reads. Outside a batch there are no `files`, and no sidecar is looked at."""
    sidecars = Sidecars()
    if files is None:
        return sidecars
    changes = Changes(plan) if files.paths else None
    for suffix in SUFFIXES:
        paths = [Path(each) for each in files.paths if each.lower().endswith(suffix)]
        content = None
        if changes and paths:
            content, dropped, warnings = (_table if suffix in GRADIENTS else _fields)(paths, changes)
            sidecars.dropped += dropped
            sidecars.warnings += warnings
        elif suffix not in GRADIENTS or files.spares_gradients:
            continue
        if not plan.outputs:
            continue
        path = beside(plan.outputs[-1].path, suffix)
        if _exists(path):
            if _holds(path, content):
                continue
            if reason := _reason_to_leave(path, files, plan, is_own=bool(paths)):
                sidecars.warnings.append(
                    f"{path} {reason}, so it is left as it is, though it does not suit the output."
                )
                continue
            if problem := _obstacle(path, content, files, plan):
                sidecars.refusal = OutputError(path, problem)
            if content is None:
                sidecars.stale.append(path.name)
        if content is not None:
            sidecars.contents[path] = content
    return sidecars


def _table(paths: Sequence[Path], changes: Changes) -> _Adapted:
    return _Adapted(_read(paths[-1])) if changes.keep_gradients else _Adapted(None, [paths[-1].name])


def _fields(paths: Sequence[Path], changes: Changes) -> _Adapted:
    fields: dict[str, Any] = {}
    for path in paths:
        content = _read(path)
        try:
            # Bytes of a Windows code page pass through as they are.
            text = content.decode(json.detect_encoding(content), "surrogateescape")
            parsed = json.loads(text, strict=False)
        except (ValueError, RecursionError) as error:
            warning = f"{path} is not JSON ({error}). Correct it, and run again with --force."
            return _Adapted(None, [each.name for each in paths], [warning])
        fields |= parsed if isinstance(parsed, dict) else {}
    false = changes.false_keys(fields)
    if false or len(paths) > 1:
        kept = {key: value for key, value in fields.items() if key not in false}
        text = json.dumps(kept, indent=2, ensure_ascii=False) + "\n"
    return _Adapted(text.encode("utf-8", "surrogateescape"), false)


def _exists(path: AnyPath) -> bool:
    with writing(path):
        return path.is_file() if isinstance(path, Url) else os.path.lexists(path)


def _holds(path: AnyPath, content: bytes | None) -> bool:
    with writing(path):
        return (isinstance(path, Url) or os.path.isfile(path)) and path.read_bytes() == content


def _reason_to_leave(path: AnyPath, files: SidecarFiles, plan: Plan, *, is_own: bool) -> str | None:
    """Why a file that does not suit the output stays beside it. `is_own` if the input has one of its kind."""
    if identity(path) in {identity(Path(each)) for each in files.paths} - {None}:
        return "belongs to the input"
    if not is_own and (owner := _other_volume(plan)):
        return f"belongs to {owner}"
    # Wrong gradients give wrong results, which nothing downstream notices.
    return "exists" if plan.options.skip_existing and not path.name.endswith(GRADIENTS) else None


def _other_volume(plan: Plan) -> str | None:
    """The name of a volume that has the output's stem and folder."""
    output = plan.outputs[-1]
    paths = (beside(output.path, suffix) for entry in FORMATS for suffix in entry.suffixes if suffix != "/")
    own = {output.path.name, *output.layout.files}
    return next((each.name for each in paths if each.name not in own and os.path.lexists(str(each))), None)


def _obstacle(path: AnyPath, content: bytes | None, files: SidecarFiles, plan: Plan) -> str | None:
    """Why a file that does not suit the output may not be replaced or, with no `content`, removed."""
    if files.are_shared:
        return "another output needs it as it is. Give this input a run with its own --out-name."
    if os.path.isdir(path):
        return "it is a folder. Remove it yourself, or choose another name."
    # A bucket has no commit to remove it with, and without an earlier output it is someone's own.
    if content is None and (isinstance(path, Url) or not os.path.lexists(plan.outputs[-1].path)):
        return "it would not suit the output. Remove it yourself, or choose another name."
    if plan.options.force:
        return None
    if path.name.endswith(GRADIENTS):
        return "it exists, and would not suit the output. Remove it, or give --force."
    return "it exists. Give --force to replace it, or --skip-existing to keep it."


def beside(volume: AnyPath, suffix: str) -> AnyPath:
    """The name of a volume's sidecar."""
    return volume.with_name(registry.stem_of(volume.name) + suffix)


def _read(path: Path) -> bytes:
    with reading(path):
        if not path.exists():
            raise registry.missing(path)
        return path.read_bytes()

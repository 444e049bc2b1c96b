"""The small files that go along with a volume in a batch. They appear in its transaction, just before it."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from poolcli.errors import OutputError, reading, writing
from poolcli.formats import registry
from poolcli.model.metadata import Entry
from poolcli.plan.plan import Plan
from poolcli.run.sidecar_keys import Changes
from poolcli.storage.location import identity, is_empty_folder
from poolcli.storage.remote import AnyPath, Url
from poolcli.storage.upload import AnyTransaction

SUFFIXES = (".json", ".bval", ".bvec")


class SidecarFiles(NamedTuple):
    paths: Sequence[str] = ()
    """Those that describe an input. A later one overrules an earlier one of its kind."""
    are_shared: bool = False
    """An earlier output of the batch has the same stem, and its sidecars must stay."""


class Sidecars:
    """What becomes of an input's sidecars under one plan."""

    def __init__(self, files: SidecarFiles, plan: Plan) -> None:
        self._files, self._plan = files, plan
        self._contents: dict[AnyPath, bytes] = {}
        self.stale: list[str] = []
        """The names of an earlier output's sidecars, which would describe this one wrongly."""
        self._dropped: list[str] = []
        self._warnings: list[str] = []
        self.refusal: OutputError | None = None
        """Why the run may not begin."""
        changes = Changes(plan) if files.paths else None
        for suffix in SUFFIXES:
            if changes and (paths := [Path(each) for each in files.paths if each.lower().endswith(suffix)]):
                content = self._fields(paths, changes) if suffix == ".json" else self._table(paths, changes)
                if plan.outputs:
                    self._place(beside(plan.outputs[-1].path, suffix), content)

    @property
    def names(self) -> list[str]:
        return [path.name for path in self._contents]

    def _table(self, paths: Sequence[Path], changes: Changes) -> bytes | None:
        if changes.keep_gradients:
            return _read(paths[-1])
        self._dropped.append(paths[-1].name)
        return None

    def _fields(self, paths: Sequence[Path], changes: Changes) -> bytes | None:
        fields: dict[str, Any] = {}
        for path in paths:
            content = _read(path)
            try:
                # Bytes of a Windows code page pass through as they are.
                text = content.decode(json.detect_encoding(content), "surrogateescape")
                parsed = json.loads(text, strict=False)
            except (ValueError, RecursionError) as error:
                self._warnings.append(
                    f"{path} is not JSON ({error}). Correct it, and run again with --force."
                )
                self._dropped += [each.name for each in paths]
                return None
            fields |= parsed if isinstance(parsed, dict) else {}
        self._dropped += (false := changes.false_keys(fields))
        if false or len(paths) > 1:
            kept = {key: value for key, value in fields.items() if key not in false}
            text = json.dumps(kept, indent=2, ensure_ascii=False) + "\n"
        return text.encode("utf-8", "surrogateescape")

    def _place(self, path: AnyPath, content: bytes | None) -> None:
        """Decide what to do about the name. With no `content`, a file there would describe the output wrongly."""
        options = self._plan.options
        with writing(path):
            is_file = path.is_file() if isinstance(path, Url) else os.path.isfile(path)
            if is_file and path.read_bytes() == content:
                return
        if is_file or os.path.lexists(path):
            is_an_inputs = identity(path) in {identity(Path(each)) for each in self._files.paths} - {None}
            if is_an_inputs or options.skip_existing:
                whose = "belongs to the input" if is_an_inputs else "exists"
                self._warnings.append(
                    f"{path} {whose}, so it is left as it is, though it does not suit the output."
                )
                return
            if self._files.are_shared:
                problem = "another output needs it as it is. Give this input a run with its own --out-name."
                self.refusal = OutputError(path, problem)
            elif os.path.isdir(path):
                self.refusal = OutputError(
                    path, "it is a folder. Remove it yourself, or choose another name."
                )
            elif content is None and isinstance(path, Url):  # A bucket has no commit to remove it with.
                self.refusal = OutputError(path, "it would not suit the output. Remove it yourself.")
            elif not options.force:
                problem = "it exists. Give --force to replace it, or --skip-existing to keep it."
                self.refusal = OutputError(path, problem)
            if content is None:
                self.stale.append(path.name)
        if content is not None:
            self._contents[path] = content

    def noted_in(self, plan: Plan) -> Plan:
        """The plan, with what is left out as metadata of its input that no output keeps."""
        if not (self._dropped or self._warnings):
            return plan
        given, *others = plan.inputs
        volume = replace(given.volume, entries=(*given.volume.entries, *map(Entry, self._dropped)))
        given = replace(given, volume=volume, warnings=(*given.warnings, *self._warnings))
        return replace(plan, inputs=(given, *others))

    def check(self) -> None:
        if self.refusal:
            raise self.refusal

    def write(self, transaction: AnyTransaction) -> bool:
        """Put them where the commit finds them. True if it is to replace or remove one."""
        for path, content in self._contents.items():
            with writing(path):
                transaction.pending.with_name(path.name).write_bytes(content)
        if (self._contents or self.stale) and is_empty_folder(output := self._plan.outputs[-1].path):
            with writing(output):
                os.rmdir(output)  # A commit of several names takes it for an earlier output.
        return self._plan.options.force and (bool(self.stale) or any(map(os.path.lexists, self._contents)))


def beside(volume: AnyPath, suffix: str) -> AnyPath:
    """The name of a volume's sidecar."""
    return volume.with_name(registry.stem_of(volume.name) + suffix)


def _read(path: Path) -> bytes:
    with reading(path):
        if not path.exists():
            raise registry.missing(path)
        return path.read_bytes()

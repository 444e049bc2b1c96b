"""Finds the volumes below a folder."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from poolcli.errors import PoolError, UsageError, reading
from poolcli.formats import listing, registry
from poolcli.options import Options
from poolcli.storage.location import canonical

log = logging.getLogger(__name__)

_BIDS_FOLDERS = ("anat", "eeg", "figures", "ieeg", "meg", "micr", "nirs")


class Found(NamedTuple):
    """An input of a batch."""

    spelled: str
    out_folder: str | None = ""
    """The folder of its output, below --out-dir. None for a folder that cannot be listed."""
    series: str | None = None
    """Which one, if a DICOM folder or file holds several."""


class Trees:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._out_dir = None if options.out_dir is None else Path(canonical(Path(options.out_dir)))
        self.others: list[str] = []
        """The files that are no volumes."""

    def volumes(self, inputs: Sequence[str]) -> Iterator[Found]:
        """The inputs, with the volumes of each folder in its place, in order of their names."""
        for spelled in inputs:
            if not os.path.isdir(spelled):
                yield Found(spelled)
            elif (real := Path(canonical(Path(spelled)))) != self._out_dir:
                yield from self._walk(spelled, "", "", (real,))
            elif len(inputs) > 1:  # As * gives it on a second run.
                log.info("%s is passed over, since it is --out-dir.", spelled)
            else:
                raise UsageError(
                    f"--out-dir is the tree {spelled} itself, so outputs would be taken for inputs. "
                    "Give it a folder of its own, which may lie inside the tree."
                )

    def _walk(self, folder: str, outer: str, inner: str, trail: tuple[Path, ...]) -> Iterator[Found]:
        """A folder that is a volume goes to `outer`, and what is in it to `inner`. `trail` is the real way here."""
        try:
            with reading(folder):
                files, folders = self._list(folder, trail[0])
            entry = None if _is_bids_folder(trail[-1]) else listing.folder_format(Path(folder), files)
        except PoolError:
            yield Found(folder, None)
            return
        named = registry.known_suffix(os.path.basename(os.path.normpath(folder)))
        if (entry and entry.markers) or (named and registry.output_format(folder)[0].markers):
            yield Found(folder, outer)
            return
        if entry:
            is_listed = entry.picked_by and self._options.pick is None
            yield from self._found(folder, outer, listing.series_in(Path(folder)) if is_listed else ())
            files = [name for name in files if not entry.claims(name)]
        volumes, others = listing.sort_files(folder, files)
        self.others += (os.path.join(folder, name) for name in others)
        for name, series in volumes.items():
            yield from self._found(os.path.join(folder, name), inner, series)
        for name in folders:
            path = os.path.join(folder, name)
            real = Path(canonical(Path(path)))
            if os.path.islink(path) and any(each.is_relative_to(real) for each in trail):
                log.info("%s is not entered, since it leads back.", path)
            elif name == "stimuli" and "dataset_description.json" in files:
                # BIDS keeps numbered pictures there, which are no slices.
                self.others += (os.path.join(top, each) for top, _, names in os.walk(path) for each in names)
            elif real != self._out_dir:
                yield from self._walk(path, inner, os.path.join(inner, name), (*trail, real))

    def _list(self, folder: str, root: Path) -> tuple[list[str], list[str]]:
        """The names of its files and of its folders, less hidden folders and links to outputs."""
        files, folders = [], []
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink() and self._is_output(entry.path, root):
                    log.info("%s is passed over, since it leads into --out-dir.", entry.path)
                elif not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                    files.append(entry.name)
                elif not entry.name.startswith("."):
                    folders.append(entry.name)
        return sorted(files), sorted(folders)

    def _is_output(self, link: str, root: Path) -> bool:
        if self._out_dir is None or root.is_relative_to(self._out_dir):
            return False
        return Path(canonical(Path(link))).is_relative_to(self._out_dir)

    def _found(self, path: str, out_folder: str, series: listing.Series) -> list[Found]:
        is_whole = self._options.pick is not None or not series
        return [Found(path, out_folder, each) for each in ([None] if is_whole else series)]


def _is_bids_folder(folder: Path) -> bool:
    """Its numbered pictures are photographs, samples or figures, and no slices."""
    return folder.name in _BIDS_FOLDERS and folder.parent.name.startswith(("sub-", "ses-"))

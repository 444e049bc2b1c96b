"""What must hold before an output is written, so that no file is lost."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from poolcli.errors import OutputError, reading, writing
from poolcli.formats import registry
from poolcli.model.units import format_bytes
from poolcli.run import disk
from poolcli.run.endpoints import OutputFile

Identity = tuple[int, int]


def identity(path: Path) -> Identity | None:
    """The same for every link to a file and every spelling of its name."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def output_paths(output: OutputFile) -> list[Path]:
    return [output.path.parent / name for name in output.layout.files]


def last_revealed(path: Path) -> Path:
    """The file whose presence shows that an output is whole. A NIfTI pair may be named by its other half."""
    if not path.name.lower().endswith((".img", ".img.gz")):
        return path
    from poolcli.formats.nifti.pairs import half_name

    return path.with_name(half_name(path.name, "hdr"))


def folders_above(path: Path) -> set[Identity]:
    """Those that hold the name, and those that hold what it links to."""
    parent = Path(os.path.realpath(path.parent))
    folders = {parent, *parent.parents, *Path(os.path.realpath(path)).parents}
    return {found for folder in folders if (found := identity(folder))}


def could_be_slice(path: Path) -> bool:
    return path.name.lower().endswith((".tif", ".tiff"))


def refuse_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    known = {source: found for source in inputs if (found := identity(source))}
    stores = [source for source in known if _is_store(source)]
    for output in outputs:
        own, is_folder = identity(output), os.path.isdir(output)
        for source, found in known.items() if own else ():
            if own == found or (is_folder and own in folders_above(source)):
                relation = "is" if own == found else "holds"
                raise OutputError(
                    output,
                    f"it {relation} the input {source}, which is never overwritten. Choose another name.",
                )
        if not own and could_be_slice(output) and identity(output.parent) in known.values():
            raise OutputError(output, "it would become a slice of its input. Write it to another folder.")
        for store in stores:
            if known[store] in folders_above(output):
                raise OutputError(output, f"it lies inside the input {store}. Write it somewhere else.")


def _is_store(path: Path) -> bool:
    with reading(path):
        return path.is_dir() and registry.is_zarr_store(path)


class OutputExists(OutputError):
    def __init__(
        self,
        path: Path,
        problem: str = "it exists. Give --force to replace it, or --skip-existing to keep it.",
    ) -> None:
        super().__init__(path, problem)


def is_finished(path: Path) -> bool:
    """Whether --skip-existing may take `path` for an output. Outputs appear whole, so existing is enough."""
    with writing(path):
        return os.path.exists(last_revealed(path)) and not _is_empty_folder(path)


def check_preview(path: Path, inputs: Iterable[Path], *, force: bool) -> None:
    refuse_inputs([path], inputs)
    if not os.path.isdir(path.parent) or os.path.isdir(path):
        raise OutputError(path, "it is a folder, or its folder does not exist. Choose another --preview.")
    if os.path.lexists(path) and not force:
        raise OutputError(path, "it exists. Give --force to replace it, or choose another --preview.")


def check_vacant(output: OutputFile, *, force: bool) -> bool:
    """Raise unless the output may be written. True if something has its name and will be replaced."""
    taken = [path for path in output_paths(output) if os.path.lexists(path)]
    writes_folder = output.is_shared or registry.FOLDER in output.format.suffixes
    if not taken or (writes_folder and _is_empty_folder(taken[0])):
        return False
    if not force and taken[-1].is_dir() and not output.is_shared:
        raise OutputExists(taken[-1], "it exists. Remove that folder, or give --skip-existing to keep it.")
    if not force:
        raise OutputExists(taken[-1])
    check = getattr(output.format.module, "check_replaceable", None)
    for path in taken:
        if path.exists() and check:
            check(path, output.layout)
        elif path.exists() and (writes_folder or not path.is_file()):
            kind = "a folder that is not a Zarr store" if path.is_dir() else "something of another kind"
            raise OutputError(
                path,
                f"it is {kind}, which --force never removes. Remove it yourself, or choose another name.",
            )
    return True


def _is_empty_folder(path: Path) -> bool:
    if path.is_symlink() or not path.is_dir():
        return False
    with os.scandir(path) as entries:
        return next(entries, None) is None


def check_room(path: Path, needed: int) -> None:
    if needed > (free := disk.free_bytes(path.parent)):
        raise OutputError(
            path,
            f"it needs {format_bytes(needed)} of disk, and {format_bytes(free)} is free. "
            "Make room, compress it, or write it elsewhere.",
        )

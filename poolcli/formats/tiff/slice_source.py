"""Reading a folder of slices. Files are open only while they are read."""

from __future__ import annotations

from pathlib import Path

from poolcli.errors import InputError
from poolcli.formats.base import Source
from poolcli.formats.tiff import tags
from poolcli.formats.tiff.contents import Contents
from poolcli.formats.tiff.directories import Directories
from poolcli.formats.tiff.library import Codings
from poolcli.formats.tiff.metadata import describe
from poolcli.formats.tiff.pages import PageList, locate
from poolcli.formats.tiff.series import Series, choose
from poolcli.formats.tiff.slice_names import check_numbering, list_slices
from poolcli.formats.tiff.source import add_pages, open_pages


def open_folder(folder: Path) -> Source:
    from poolcli.errors import reading

    names = list_slices(folder)
    paths = [folder / name for name in names]
    codings, pages = Codings(), PageList()
    with reading(paths[0]), Directories(paths[0]) as file:
        contents = Contents(file, codings, len(paths))
        first = _only_series(contents)
        add_pages(file.path, first.shape, first.pages(), pages)
        # The files of one OME-TIFF say themselves how they fit together.
        linked = len(set(pages.paths)) > 1
        volume = describe(contents, first, pages.codings[0], slices=0 if linked else len(paths))
    if linked:
        if strays := set(paths) - set(pages.paths):
            raise InputError(
                min(strays), f"it is not part of the OME-TIFF {names[0]}. Name that file instead."
            )
        return open_pages(pages, volume, (folder, *first.companions))
    warnings = check_numbering(folder, names, axis_known=not volume.axes_assumed)
    one_page = len(pages) == 1
    for path in paths[1:]:
        with reading(path), Directories(path) as file:
            if one_page and _is_one_page(file):
                page = locate(file, file.first, codings)
                if page.coding.content == pages.codings[0].content:
                    pages.append(page)
                    continue
            series = _only_series(Contents(file, codings, len(paths)))
            if (series.shape, series.type_name) != (first.shape, first.type_name):
                raise InputError(
                    path,
                    f"this slice is {series.shape} {series.type_name}, but {names[0]} is {first.shape} "
                    f"{first.type_name}. Move it out of the folder, or export it like the others.",
                )
            add_pages(path, series.shape, series.pages(), pages)
            if pages.codings[-1].content != pages.codings[0].content:
                raise InputError(path, f"its pages are laid out unlike those of {names[0]}. Export it again.")
    source = open_pages(pages, volume, (folder,))
    source.warnings = (*contents.warnings, *warnings)
    return source


def _only_series(contents: Contents) -> Series:
    try:
        return contents.series[choose(contents.file.path, contents.series, None)]
    except InputError:
        problem = "it holds several images, so it is not one slice. Name the file itself, with --series."
        raise InputError(contents.file.path, problem) from None


def _is_one_page(file: Directories) -> bool:
    """Whether tifffile, which takes ten times as long to open a slice, has nothing to add."""
    if len(file.chain()) > 1:
        return False
    entries = file.entries(file.first)
    description = file.content(entries[tags.DESCRIPTION]) if tags.DESCRIPTION in entries else b""
    stacked = b"images=" in description.replace(b"images=1\n", b"") or b'"truncated"' in description
    return not stacked and tags.UIC_PLANES not in entries

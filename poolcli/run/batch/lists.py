"""The list of paths that --from-list names."""

from __future__ import annotations

import os
import re

from poolcli.storage.local import decode_names


def parse_path_list(content: bytes) -> list[str]:
    """One path a line, or as from `find -print0`. Bytes that are not UTF-8 pass through, as in file names."""
    is_utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = content.decode("utf-16", "replace") if is_utf16 else decode_names(content)
    lines: list[str] = []
    for record in text.split("\0"):
        # Between NULs, a line break is part of the name if there is such a file.
        lines += [record] if "\0" in text and os.path.lexists(record) else re.split("[\r\n]", record)
    return [_as_meant(path) for line in lines if (path := line.removeprefix("\ufeff")).strip()]


def _as_meant(line: str) -> str:
    """Spaces and quotes round a path are part of it only if such a file exists."""
    if os.path.lexists(line):
        return line
    bare = line.strip()
    return bare[1:-1] if len(bare) > 2 and bare[0] == bare[-1] == '"' else bare

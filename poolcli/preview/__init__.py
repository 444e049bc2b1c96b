"""The picture of --preview: a sheet with a row for each file, which shows its input beside its output."""

from poolcli.preview.rows import draw_row, report_row
from poolcli.preview.sheet import Row, write_sheet

__all__ = ["Row", "draw_row", "report_row", "write_sheet"]

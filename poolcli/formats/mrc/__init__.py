"""MRC and CCP4 maps. The header's layout is mrcfile's; the voxels are streamed here."""

from poolcli.formats.mrc.reading import open_source
from poolcli.formats.mrc.writing import create_sink, plan_output

__all__ = ["create_sink", "open_source", "plan_output"]

"""NRRD, attached and detached. pynrrd parses the header's fields; the voxels are streamed here."""

from poolcli.formats.nrrd.reading import open_source
from poolcli.formats.nrrd.writing import create_sink, plan_output

__all__ = ["create_sink", "open_source", "plan_output"]

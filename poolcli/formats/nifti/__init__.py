"""NIfTI-1, NIfTI-2 and Analyze. nibabel interprets the header; the voxels are streamed here."""

from poolcli.formats.nifti.reading import open_source
from poolcli.formats.nifti.writing import create_sink, plan_output

__all__ = ["create_sink", "open_source", "plan_output"]

"""From options and volumes to a frozen plan. Planning reads no voxel and writes no file."""

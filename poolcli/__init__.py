"""Pool and downsample volumes of any size."""

"""Arrays in, arrays out: what the devices share, and a package for each."""

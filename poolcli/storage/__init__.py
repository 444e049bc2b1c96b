"""Where files lie, and how an output appears whole. Only this package knows the operating system."""

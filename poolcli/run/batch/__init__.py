"""Many files in one command: finding them, naming their outputs, and running them side by side."""

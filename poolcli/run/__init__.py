"""Runs plans: on arrays in memory, or block by block from files to an output that appears whole."""

"""Tests of the file formats, below the engine."""

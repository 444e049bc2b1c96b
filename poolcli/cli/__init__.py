"""The command line. Nothing outside this package imports click or rich."""

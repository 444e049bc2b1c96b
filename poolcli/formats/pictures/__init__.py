"""Folders of PNG or JPEG files, one for each slice of a stack."""

"""The pooling methods, each as a record of its kernel family, type rule and gradient."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Method:
    name: str
    summary: str
    family: Literal["fold", "select"]
    """A fold merges voxels two at a time, so it is separable. A selection has to sort the window."""
    type_rule: Literal["same", "mean", "sum", "norm"] = "same"
    """How its results' type follows from the input's; see `conversion.natural_type`."""
    gradient: Literal["spread", "winner", "norm"] | None = None
    mixes_values: bool = False
    """Its results need not be values of the input, which ruins labels."""
    divides: bool = False
    grows: bool = False
    """Its results grow with the window, so they cannot share the input's scaling or be a pyramid level."""
    composes: bool = False
    """A window's result follows from those of its parts, kept unrounded, so a pyramid takes one pass."""
    largest: bool = False
    """Of the extremes, it takes the upper one."""
    votes: bool = False
    """It takes the commonest value, so it has ties to settle."""
    footprint: Literal["touch", "centre", "area", "interpolation"] = "touch"
    """What it sees of a grid whose voxels are not made of whole ones; see `boxes.Footprint`."""
    filters: bool = False
    """It takes --filter."""
    takes_complex: bool = False
    parameter: Literal["power", "percent"] | None = None


METHODS = {
    method.name: method
    for method in (
        Method(
            "avg",
            "The mean of each window. Integer means are exact, and round half to even.",
            "fold",
            "mean",
            "spread",
            mixes_values=True,
            divides=True,
            composes=True,
            footprint="interpolation",
            filters=True,
            takes_complex=True,
        ),
        Method(
            "max", "The largest value in each window.", "fold", gradient="winner", composes=True, largest=True
        ),
        Method("min", "The smallest value in each window.", "fold", gradient="winner", composes=True),
        Method(
            "sum",
            "The sum of each window, in a type wide enough to hold it.",
            "fold",
            "sum",
            "spread",
            mixes_values=True,
            grows=True,
            footprint="area",
            takes_complex=True,
        ),
        Method("median", "The middle value of each window; the lower one of two.", "select"),
        Method(
            "mode",
            "The most frequent value in each window, for labels; the first on a tie.",
            "select",
            votes=True,
            footprint="area",
        ),
        Method(
            "nearest",
            "The voxel under the centre of each window. It is quick, and aliases.",
            "fold",
            gradient="spread",
            footprint="centre",
            takes_complex=True,
        ),
        Method("percentile", "The value at --percent of each sorted window.", "select", parameter="percent"),
        Method(
            "lp",
            "The Lp norm of each window: (sum of |x|^P)^(1/P).",
            "fold",
            "norm",
            "norm",
            mixes_values=True,
            grows=True,
            parameter="power",
        ),
    )
}

FRACTIONS = replace(
    METHODS["avg"], name="fractions", gradient=None, footprint="area", filters=False, takes_complex=False
)
"""The mean of each label's mask. It adds an axis, so it is a command and no --method."""

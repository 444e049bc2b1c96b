"""Which axis of X each axis of DZDY stands for. A forward run into another format moves axes by letter."""

from __future__ import annotations

from poolcli.model.volume import SPATIAL, Shape, Volume


def _by_letter(upstream: str, letters: str) -> list[int] | None:
    """As in an output, a `t` or `c` that X lacks is one of its `n` axes."""
    batch_axes = (axis for axis, letter in enumerate(letters) if letter == "n")
    found = [
        letters.find(letter)
        if letter in SPATIAL or (letter != "n" and letter in letters)
        else next(batch_axes, -1)
        for letter in upstream
    ]
    return found if sorted(found) == list(range(len(letters))) else None


def match_axes(
    upstream: Volume, letters: str, expected: Shape, *, letters_assumed: bool
) -> tuple[list[int], tuple[str, ...]]:
    """For each axis of DZDY, that of X, which has `letters` and pools to `expected`; and any warning."""
    by_place, by_letter = list(range(upstream.ndim)), _by_letter(upstream.axes, letters)
    if not by_letter or by_letter == by_place:
        return by_place, ()
    if not (upstream.axes_assumed or letters_assumed):
        return by_letter, ()
    fits_by_letter = upstream.shape == tuple(expected[axis] for axis in by_letter)
    if not (fits_by_letter and upstream.shape == expected):
        return by_letter if fits_by_letter else by_place, ()
    if upstream.axes_assumed:
        advice = (
            f"by place, though its own may be {upstream.axes}. Save it with names for its axes to be sure."
        )
    else:
        advice = f"by letter; its own are {upstream.axes}. Give --axes to be sure."
    warning = f"X is taken to have the axes {letters}, and DZDY is matched to them {advice}"
    return by_place if upstream.axes_assumed else by_letter, (warning,)

"""Pooling as the manual defines it: one window at a time, in exact arithmetic. It shares no code with poolcli."""

import itertools
import math
from collections import Counter
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np


def sliding(length, kernel, stride=1, dilation=1, padding=(0, 0), ceil=False):
    """Per output: the real indices, and how many taps lie in the volume or its padding."""
    low, high = padding
    steps = Fraction(length + low + high - dilation * (kernel - 1) - 1, stride)
    count = (math.ceil(steps) if ceil else math.floor(steps)) + 1
    if ceil and (count - 1) * stride >= length + low:
        count -= 1
    windows = [[output * stride - low + tap * dilation for tap in range(kernel)] for output in range(count)]
    return [
        ([at for at in taps if 0 <= at < length], sum(at < length + high for at in taps)) for taps in windows
    ]


def adaptive(length, size):
    spans = [range(i * length // size, math.ceil(Fraction((i + 1) * length, size))) for i in range(size)]
    return [(list(span), len(span)) for span in spans]


def by_factor(shape, factors):
    return [sliding(length, factor, factor, ceil=True) for length, factor in zip(shape, factors, strict=True)]


def _each_window(x, windows, nan, ignore):
    """Per output: its index, its kept (index, value) pairs in C order, its padding, and whether it met `ignore`."""
    ignored = x.dtype.type(ignore).item() if ignore is not None else None
    for output in np.ndindex(*map(len, windows)):
        chosen = [axis[at] for axis, at in zip(windows, output, strict=True)]
        voxels = [(index, x[index].item()) for index in itertools.product(*(real for real, _ in chosen))]
        kept = [(at, value) for at, value in voxels if value != ignored and (nan != "omit" or value == value)]
        padding = math.prod(padded for _, padded in chosen) - len(voxels)
        yield output, kept, padding, any(value == ignored for _, value in voxels)


def _in_tie_order(kept, tie_order):
    return sorted(kept, key=lambda pair: pair[0][:: 1 if tie_order == "c" else -1])


def _norm(values, power):
    if any(math.isinf(value) for value in values):
        return math.inf
    with localcontext(prec=40, Emax=10**9, Emin=-(10**9)):
        total = sum((+abs(Decimal(value))) ** Decimal(power) for value in values)
        return total ** (1 / Decimal(power))


def _reduce(method, values, padding, count_pad, power, percent, ties):
    """The exact result, and the magnitude that its error is measured against."""
    if any(value != value for value in values):
        return math.nan, 0
    if method == "lp":
        norm = _norm(values, power)
        return (norm, 0) if norm == math.inf else (Fraction(norm), Fraction(norm))
    if method in ("avg", "sum"):
        if infinite := [value for value in values if math.isinf(value)]:
            return sum(infinite), 0
        divisor = len(values) + padding * count_pad if method == "avg" else 1
        return sum(map(Fraction, values)) / divisor, sum(abs(Fraction(value)) for value in values) / divisor
    if method == "mode":
        counts = Counter(values)
        return min(
            counts, key=lambda value: (-counts[value], value if ties == "smallest" else values.index(value))
        ), 0
    share = {"min": 0, "median": 50, "max": 100}.get(method, percent)
    return sorted(values)[Fraction(str(share)) * (len(values) - 1) // 100], 0


def pool(
    x,
    windows,
    method,
    *,
    count_pad=False,
    nan="propagate",
    ignore=None,
    power=2,
    percent=None,
    ties="first",
    tie_order="c",
):
    """Two object arrays: the exact results, and their magnitudes."""
    exact, magnitudes = (np.zeros([len(axis) for axis in windows], object) for _ in range(2))
    for output, kept, padding, met_ignored in _each_window(x, windows, nan, ignore):
        if kept:
            values = [value for _, value in _in_tie_order(kept, tie_order)]
            exact[output], magnitudes[output] = _reduce(
                method, values, padding, count_pad, power, percent, ties
            )
        else:
            exact[output] = x.dtype.type(ignore).item() if met_ignored else math.nan
            magnitudes[output] = abs(Fraction(exact[output])) if math.isfinite(exact[output]) else 0
    return exact, magnitudes


def assert_matches(result, expected):
    """Integers must be the exact result rounded half to even, and floats within the promised bound."""
    exact, magnitudes = expected
    assert result.shape == exact.shape
    if result.dtype.kind != "f":
        assert result.ravel().tolist() == [round(value) for value in exact.ravel()]
        return
    limits = np.finfo(result.dtype)
    tolerance = Fraction({2: 2.0**-11, 4: 1e-6, 8: 1e-14}[result.itemsize])
    for got, wanted, magnitude in zip(
        result.ravel().tolist(), exact.ravel(), magnitudes.ravel(), strict=True
    ):
        if isinstance(wanted, float) and not math.isfinite(wanted):
            assert got == wanted or (math.isnan(got) and math.isnan(wanted)), (got, wanted)
        elif math.isinf(got):
            assert Fraction(wanted) * (1 if got > 0 else -1) > Fraction(float(limits.max)), (got, wanted)
        else:
            slack = tolerance * magnitude + Fraction(float(limits.smallest_subnormal)) * bool(magnitude)
            assert abs(Fraction(got) - Fraction(wanted)) <= slack, (got, float(wanted))


def backward(
    x, dzdy, windows, method, *, count_pad=False, nan="propagate", ignore=None, power=2, tie_order="c"
):
    dzdx = np.zeros(x.shape)
    for output, kept, padding, _ in _each_window(x, windows, nan, ignore):
        share, values = float(dzdy[output]), [value for _, value in kept]
        if not kept:
            continue
        if method in ("max", "min"):
            ordered = _in_tie_order(kept, tie_order)
            extreme = (max if method == "max" else min)(values)
            nans = [index for index, value in ordered if value != value]
            dzdx[nans[0] if nans else next(index for index, value in ordered if value == extreme)] += share
        elif method == "lp":
            norm = sum(abs(value) ** power for value in values) ** (1 / power)
            for index, value in kept:
                if value or norm != norm:
                    dzdx[index] += share * math.copysign((abs(value) / norm) ** (power - 1), value)
        else:
            for index, _ in kept:
                dzdx[index] += share / (len(kept) + padding * count_pad if method == "avg" else 1)
    return dzdx


def winners(x, windows, method, pooled, *, nan="propagate", ignore=None, tie_order="c"):
    """Each winner's flat index over the axes `pooled`, or -1."""
    found = np.full([len(axis) for axis in windows], -1, np.int64)
    for output, kept, _, _ in _each_window(x, windows, nan, ignore):
        if ordered := _in_tie_order(kept, tie_order):
            nans = [pair for pair in ordered if pair[1] != pair[1]]
            place, _ = (
                nans[0] if nans else (max if method == "max" else min)(ordered, key=lambda pair: pair[1])
            )
            found[output] = np.ravel_multi_index([place[at] for at in pooled], [x.shape[at] for at in pooled])
    return found


def fast_pool(x, windows, method):
    """The same for real files, which are too large to visit voxel by voxel: avg, sum, max and min."""
    is_integer = x.dtype.kind in "biu"
    result, counts = x, np.ones([1] * x.ndim, np.int64)
    if method in ("avg", "sum"):
        result = x.astype(np.int64 if is_integer else np.result_type(x.dtype, np.float64))
    fold = {"max": np.max, "min": np.min}.get(method, np.sum)
    for axis, along in enumerate(windows):
        result = np.stack([fold(result.take(real, axis), axis) for real, _ in along], axis)
        counts = counts * np.reshape([len(real) for real, _ in along], [-1] + [1] * (x.ndim - axis - 1))
    if method != "avg":
        return result
    if not is_integer or x.dtype.kind == "b":
        return result / counts
    whole, rest = np.divmod(result, counts)
    return whole + ((2 * rest > counts) | ((2 * rest == counts) & (whole % 2 == 1)))


def grid_matrix(length, count, start, step, method, *, filter=None, weights="overlap"):
    """One axis as a dense matrix of weights, with a row for each output. A row of zeros touches no input."""
    matrix, half = np.zeros((count, length), object), Fraction(1, 2)
    start, step = Fraction(start), Fraction(step)
    reach, keeps_grid = max(step, 1), step == 1 and start.denominator == 1
    for output, voxel in np.ndindex(count, length):
        centre = start + (output + half) * step

        def overlap(width, centre=centre, voxel=voxel):
            return max(min(voxel + 1, centre + width / 2) - max(voxel, centre - width / 2), 0)

        distance = abs(voxel + half - min(max(centre, half), length - half)) / reach
        if not -step / 2 < centre < length + step / 2:
            weight = 0
        elif method == "nearest" or (method == "mode" and step <= 1 and weights != "equal"):
            weight = int(voxel == min(max(math.ceil(centre) - 1, 0), length - 1))
        elif filter == "gaussian" and not keeps_grid:
            weight = Fraction(math.exp(-2 * distance**2)) * (distance <= Fraction(3, 2))
        elif filter == "lanczos" and not keeps_grid:
            is_lobe = distance < 3 and (distance == 0 or distance.denominator > 1)
            weight = Fraction(np.sinc(float(distance)) * np.sinc(float(distance / 3))) * is_lobe
        elif weights == "equal" or method not in ("avg", "sum", "mode", "fractions"):
            weight = int(overlap(step) > 0)
        else:
            weight = overlap(Fraction(reach) if method == "avg" else step)
        matrix[output, voxel] = weight
    return matrix


def _weighed_windows(x, matrices, nan, ignore):
    """Per output: its index, its (index, weight) pairs that count, and whether it met `ignore`; None if it has none."""
    for output in np.ndindex(*map(len, matrices)):
        rows = [matrix[at] for matrix, at in zip(matrices, output, strict=True)]
        indices = list(itertools.product(*map(np.flatnonzero, rows)))
        kept = [at for at in indices if x[at].item() != ignore and (nan != "omit" or x[at] == x[at])]
        weights = [math.prod(row[each] for row, each in zip(rows, at, strict=True)) for at in kept]
        met_ignored = any(x[at].item() == ignore for at in indices) if indices else None
        yield output, list(zip(kept, weights, strict=True)), met_ignored


def resample(
    x, matrices, method, *, nan="propagate", ignore=None, fill=0, ties="first", tie_order="c", **parameters
):
    """As `pool`, for any grid."""
    exact, magnitudes = (np.zeros(list(map(len, matrices)), object) for _ in range(2))
    for output, kept, met_ignored in _weighed_windows(x, matrices, nan, ignore):
        kept.sort(key=lambda pair: pair[0][:: 1 if tie_order == "c" else -1])
        values, weights = [x[at].item() for at, _ in kept], [weight for _, weight in kept]
        divisor = sum(weights) if method == "avg" else 1
        if not kept:
            exact[output] = fill if met_ignored is None else ignore if met_ignored else math.nan
        elif method not in ("avg", "sum", "mode") or any(value != value for value in values):
            reduction = "max" if method == "nearest" else method
            exact[output], magnitudes[output] = _reduce(
                reduction, values, 0, False, parameters.get("power", 2), parameters.get("percent"), ties
            )
        elif method == "mode":
            totals = Counter()
            for value, weight in zip(values, weights, strict=True):
                totals[value] += weight
            tied = [value for value in totals if totals[value] >= max(totals.values()) - 1e-9]
            exact[output] = tied[0] if ties == "first" else min(tied)
        elif not all(map(math.isfinite, values)):
            exact[output] = sum(
                value * float(weight / divisor)
                for value, weight in zip(values, weights, strict=True)
                if math.isinf(value)
            )
        else:
            terms = [
                Fraction(value) * weight / divisor for value, weight in zip(values, weights, strict=True)
            ]
            exact[output], magnitudes[output] = sum(terms), sum(map(abs, terms))
    return exact, magnitudes


def resample_backward(x, dzdy, matrices, method, *, nan="propagate", ignore=None):
    """The transpose of a weighted mean or sum."""
    dzdx = np.zeros(x.shape)
    for output, kept, _ in _weighed_windows(x, matrices, nan, ignore):
        divisor = sum(weight for _, weight in kept) if method == "avg" else 1
        for at, weight in kept:
            dzdx[at] += float(dzdy[output]) * float(weight / divisor)
    return dzdx

"""The kernel that splits the unit square into a network's linear pieces.

On a polygon where no unit of the earlier layers changes sign, a layer's inputs are affine in the
position. The polygon is halved along the line where one of that layer's units changes sign, until
bounds show that a single class wins all of it, or the scores themselves are affine. With one axis,
the polygons are strips.
"""

from functools import partial

import numpy as np

from ldpaudit.inference.compiling import compiled
from ldpaudit.numerics import Array, Floats, Ints

LOW, HIGH = -1e-9, 1 + 1e-9
"""The square is a little too large, so that the ends of a range lie inside it."""

# Keeps a kink at a round value off the outputs, where two pieces would have to agree on it.
_SHIFT = np.pi * 1e-13
_ON_THE_LINE = 1e-14
_FARTHEST = 0.01

# These allocate nothing, and counting references to their views would double their time.
_inner = partial(compiled, _nrt=False)

Found = list[tuple[float, float, float, float, float, float, float]]
"""Segments: both ends, the distance within which rounding decides, the right class and the left."""


@_inner
def _ranges(form: Floats, width: int, polygon: Floats, low: Floats, high: Floats) -> None:
    for unit in range(width):
        low[unit], high[unit] = np.inf, -np.inf
    for corner in range(len(polygon)):
        x, y = polygon[corner, 0], polygon[corner, 1]
        for unit in range(width):
            value = form[0, unit] + x * form[1, unit] + y * form[2, unit]
            low[unit] = value if value < low[unit] else low[unit]
            high[unit] = value if value > high[unit] else high[unit]


@_inner
def _relax(form: Floats, leak: Floats, low: Floats, high: Floats, out: Floats) -> None:
    """After the activation: the middle of a band of parallel lines, and half its height."""
    for unit in range(len(leak)):
        least, most = low[unit] - form[3, unit], high[unit] + form[3, unit]
        slope, middle = 1.0 if least >= 0 else leak[unit], 0.0
        if least < 0 < most:
            slope = (most - leak[unit] * least) / (most - least)
            middle = (leak[unit] - slope) * least / 2
        out[0, unit] = slope * form[0, unit] + middle
        out[1, unit], out[2, unit] = slope * form[1, unit], slope * form[2, unit]
        out[3, unit] = abs(slope) * form[3, unit] + abs(middle)


@_inner
def _multiply(form: Floats, weights: Floats, bias: Floats, live: Ints, out: Floats) -> None:
    """Most units are off, and few have an error. The others are added four at a time."""
    width, count = len(bias), 0
    for unit in range(width):
        out[0, unit], out[1, unit], out[2, unit], out[3, unit] = bias[unit], 0.0, 0.0, 0.0
    for source in range(len(weights) // width):
        live[count] = source
        count += (form[0, source] != 0) | (form[1, source] != 0) | (form[2, source] != 0)
        error = form[3, source]
        if error != 0:
            line, total = weights[source * width :], out[3]
            for unit in range(width):
                total[unit] += error * abs(line[unit])
    for start in range(0, count, 4):
        i, j = live[start], live[min(start + 1, count - 1)]
        k, m = live[min(start + 2, count - 1)], live[min(start + 3, count - 1)]
        first, second = weights[i * width :], weights[j * width :]
        third, fourth = weights[k * width :], weights[m * width :]
        for part in range(3):
            a, b = form[part, i], form[part, j] * (j != i)
            c, d = form[part, k] * (k != j), form[part, m] * (m != k)
            total = out[part]
            for unit in range(width if abs(a) + abs(b) + abs(c) + abs(d) > 0 else 0):
                total[unit] += (
                    a * first[unit] + b * second[unit] + c * third[unit] + d * fourth[unit]
                )


@_inner
def _lead(scores: Floats, first: int, second: int, x: float, y: float) -> float:
    by_x, by_y = scores[1, first] - scores[1, second], scores[2, first] - scores[2, second]
    return scores[0, first] - scores[0, second] + x * by_x + y * by_y


@_inner
def _winner(scores: Floats, classes: int, x: float, y: float, tie: float) -> int:
    best = 0
    for rival in range(1, classes):
        if _lead(scores, rival, best, x, y) > (rival - best) * tie:
            best = rival
    return best


@_inner
def _wins_all(
    scores: Floats, best: int, hidden: Floats, weights: Floats, classes: int, polygon: Floats,
    margin: float,
) -> bool:  # fmt: skip
    sources = len(weights) // classes
    for rival in range(classes):
        if rival == best:
            continue
        needed = margin
        for source in range(sources):
            error = hidden[3, source]
            if error != 0:
                needed += error * abs(
                    weights[source * classes + best] - weights[source * classes + rival]
                )
        for corner in range(len(polygon)):
            if _lead(scores, best, rival, polygon[corner, 0], polygon[corner, 1]) <= needed:
                return False
    return True


@_inner
def _half(polygon: Floats, constant: float, by_x: float, by_y: float, out: Floats) -> int:
    """The part where the affine function is positive. Returns its number of corners."""
    count = 0
    for corner in range(len(polygon)):
        x0, y0, x1, y1 = (
            polygon[corner - 1, 0],
            polygon[corner - 1, 1],
            polygon[corner, 0],
            polygon[corner, 1],
        )
        before, after = constant + x0 * by_x + y0 * by_y, constant + x1 * by_x + y1 * by_y
        if (before > 0) != (after > 0):
            share = before / (before - after)
            out[count, 0], out[count, 1] = x0 + share * (x1 - x0), y0 + share * (y1 - y0)
            count += 1
        if after > 0:
            out[count, 0], out[count, 1] = x1, y1
            count += 1
    return count


@compiled
def _between(
    scores: Floats, right: int, left: int, classes: int, polygon: Floats, tie: float,
    margin: float, found: Found,
) -> None:  # fmt: skip
    """The segment on which two classes tie and lead. The corners run anticlockwise."""
    xa = ya = xb = yb = np.nan
    offset = (left - right) * tie
    for corner in range(len(polygon)):
        x0, y0, x1, y1 = (
            polygon[corner - 1, 0],
            polygon[corner - 1, 1],
            polygon[corner, 0],
            polygon[corner, 1],
        )
        before = _lead(scores, right, left, x0, y0) + offset
        after = _lead(scores, right, left, x1, y1) + offset
        if (before > 0) != (after > 0):
            share = before / (before - after)
            if after > 0:
                xa, ya = x0 + share * (x1 - x0), y0 + share * (y1 - y0)
            else:
                xb, yb = x0 + share * (x1 - x0), y0 + share * (y1 - y0)
    if np.isnan(xa):
        return
    for rival in range(classes):
        if rival in (right, left):
            continue
        before = _lead(scores, right, rival, xa, ya) + (rival - right) * tie
        after = _lead(scores, right, rival, xb, yb) + (rival - right) * tie
        if before <= 0 and after <= 0:
            return
        if before <= 0 or after <= 0:
            share = before / (before - after)
            x, y = xa + share * (xb - xa), ya + share * (yb - ya)
            xa, ya, xb, yb = (x, y, xb, yb) if before <= 0 else (xa, ya, x, y)
    slope = np.hypot(scores[1, right] - scores[1, left], scores[2, right] - scores[2, left])
    found.append((xa, ya, xb, yb, min(margin / slope, _FARTHEST), float(right), float(left)))
    # A class's outline goes on along the top, from or to the left corner.
    if ya == HIGH:
        found.append((LOW, HIGH, xa, HIGH, 0.0, float(right), float(left)))
    if yb == HIGH:
        found.append((xb, HIGH, LOW, HIGH, 0.0, float(right), float(left)))


@compiled
def _outline(
    scores: Floats, classes: int, polygon: Floats, tie: float, margin: float, found: Found
) -> None:
    """Where scores all but tie and do not cross, a segment has one class on both sides."""
    best, mixed = _winner(scores, classes, polygon[0, 0], polygon[0, 1], tie), False
    for corner in range(1, len(polygon)):
        mixed |= _winner(scores, classes, polygon[corner, 0], polygon[corner, 1], tie) != best
    for first in range(classes if mixed else 0):
        for second in range(first + 1, classes):
            _between(scores, first, second, classes, polygon, tie, margin, found)
    for rival in range(0 if mixed else classes):
        for corner in range(len(polygon)):
            x0, y0, x1, y1 = (
                polygon[corner - 1, 0],
                polygon[corner - 1, 1],
                polygon[corner, 0],
                polygon[corner, 1],
            )
            if tie < 2 * abs(_lead(scores, best, rival, x1, y1)) < margin:
                if 2 * abs(_lead(scores, best, rival, x0, y0)) >= margin:
                    x0, y0 = x1, y1
                found.append((x0, y0, x1, y1, -2 * LOW, float(best), float(best)))


@compiled
def trace_squares(
    first: Floats,
    directions: Floats,
    ties: Floats,
    margins: Floats,
    widths: Ints,
    weights: Floats,
    biases: Floats,
    leaks: Floats,
    influence: Floats,
    budget: float,
) -> tuple[Array, Ints, Ints, float]:
    """For each square: its segments, their number, and the class at its top right corner.

    `weights` holds those of the second layer and later in a line. The last three arrays have a
    line per layer. Also returns the products that it took, and stops once they pass the budget.
    """
    last, widest, depth = len(widths) - 1, biases.shape[1], widths.sum() + 8
    classes, at = widths[last], np.zeros(len(widths) + 1, dtype=np.int64)
    for layer in range(1, last + 1):
        at[layer + 1] = at[layer] + widths[layer - 1] * widths[layer]
    exact, bounded, active = (
        np.zeros((last + 1, 4, widest)),
        np.zeros((4, widest)),
        np.zeros((4, widest)),
    )
    low, high, live = np.empty(widest), np.empty(widest), np.empty(widest, dtype=np.int64)
    # A stack of polygons. Each split adds one polygon and at most one corner.
    corners, current = np.empty((depth * 16, 2)), np.empty((2 * depth, 2))
    starts, layers = np.zeros(depth + 1, dtype=np.int64), np.zeros(depth, dtype=np.int64)
    found = [(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0) for _ in range(0)]
    counts, tops, work = (
        np.zeros(len(first), dtype=np.int64),
        np.zeros(len(first), dtype=np.int64),
        0.0,
    )

    for square in range(len(first)):
        for unit in range(widths[0]):
            by_x, by_y = directions[0, unit], directions[1, unit]
            exact[0, 0, unit] = first[square, unit] + _SHIFT * (by_x + by_y / np.e)
            exact[0, 1, unit], exact[0, 2, unit] = by_x, by_y
        corners[:4] = LOW
        corners[1, 0] = corners[2, 0] = corners[2, 1] = corners[3, 1] = HIGH
        starts[1], layers[0], waiting, before = 4, 0, 1, len(found)
        while waiting:
            waiting -= 1
            layer, size, has_top = layers[waiting], starts[waiting + 1] - starts[waiting], False
            if (
                work > budget
                or waiting + 2 > depth
                or size > depth
                or starts[waiting] + 4 * size > len(corners)
            ):
                return np.empty((0, 7)), counts, tops, np.inf
            polygon = current[:size]
            for corner in range(size):
                x, y = corners[starts[waiting] + corner, 0], corners[starts[waiting] + corner, 1]
                polygon[corner, 0], polygon[corner, 1] = x, y
                has_top |= x == HIGH and y == HIGH

            split = -1
            while layer < last:
                form, most = exact[layer], 0.0
                _ranges(form, widths[layer], polygon, low, high)
                for unit in range(widths[layer]):
                    beyond = min(-low[unit], high[unit])
                    scale = abs(form[0, unit]) + abs(form[1, unit]) + abs(form[2, unit])
                    if beyond > _ON_THE_LINE * scale and beyond * influence[layer, unit] > most:
                        split, most = unit, beyond * influence[layer, unit]
                work += 40 * widths[layer]
                if split >= 0:
                    break
                for unit in range(widths[layer]):
                    slope = 1.0 if low[unit] + high[unit] > 0 else leaks[layer, unit]
                    for part in range(4):
                        active[part, unit] = slope * form[part, unit]
                layer += 1
                own = weights[at[layer] : at[layer + 1]]
                _multiply(active, own, biases[layer, : widths[layer]], live, exact[layer])
                work += len(own)

            if split < 0:
                _outline(exact[last], classes, polygon, ties[square], margins[square], found)
                work += 20 * classes * classes
                if has_top:
                    tops[square] = _winner(exact[last], classes, HIGH, HIGH, ties[square])
                continue

            form = exact[layer]
            for later in range(layer + 1, last + 1):
                if later > layer + 1:
                    _ranges(form, widths[later - 1], polygon, low, high)
                _relax(form, leaks[later - 1, : widths[later - 1]], low, high, active)
                own = weights[at[later] : at[later + 1]]
                _multiply(active, own, biases[later, : widths[later]], live, bounded)
                form, work = bounded, work + len(own) + 40 * widths[later - 1]
            best = _winner(bounded, classes, polygon[0, 0], polygon[0, 1], 0.0)
            own = weights[at[last] : at[last + 1]]
            if _wins_all(bounded, best, active, own, classes, polygon, margins[square]):
                if has_top:
                    tops[square] = best
                continue

            c, x, y = exact[layer, 0, split], exact[layer, 1, split], exact[layer, 2, split]
            for sign in (1.0, -1.0):
                count = _half(polygon, sign * c, sign * x, sign * y, corners[starts[waiting] :])
                starts[waiting + 1], layers[waiting] = starts[waiting] + count, layer
                waiting += 1
        counts[square] = len(found) - before

    segments = np.empty((len(found), 7))
    for line, segment in enumerate(found):
        for part in range(7):
            segments[line, part] = segment[part]
    return segments, counts, tops, work

"""The kernel that finds a network's decision boundary in the unit square, as straight segments.

The square stands for the ranges of two numeric private columns. On a polygon where no unit of the
earlier layers changes sign, a layer's inputs are affine in the position (x, y). They are held as a
form: four rows with each unit's constant, its slope in x, its slope in y, and a bound on its error.

Starting from the whole square, each polygon is taken through the layers until a unit changes sign
within it. From there, bounds are carried on to the scores. If they show that a single class wins
all of the polygon, it holds no boundary and is dropped. Otherwise it is halved along that unit's
line. Where no unit changes sign, the scores themselves are affine, and the boundary is where the
two best tie. With one column, x is unused and the polygons are strips.
"""

import numpy as np

from ldpaudit.inference.compiling import compiled, inner
from ldpaudit.models.structure import Layer
from ldpaudit.numerics import Array, Floats, Ints

LOW, HIGH = -1e-9, 1 + 1e-9
"""The square is a little too large, so that the ends of a range lie inside it."""

# Keeps a kink at a round value off the outputs, where two pieces would have to agree on it.
_SHIFT = np.pi * 1e-13
_ON_THE_LINE = 1e-14
_FARTHEST = 0.01
_NARROW = 8  # Fewer units than this gain nothing from vector instructions.

Outline = list[tuple[float, float, float, float, float, float, float]]
"""Segments: both ends, the distance within which rounding decides, the right class and the left."""


Packed = tuple[Ints, Floats, Floats, Floats, Floats]
"""The layers' widths; the weights of the second and later ones, one after another; and, with a row
per layer, the biases, the leaks and each unit's influence. That is roughly how much its bend moves
the scores, and only decides what is split first.
"""


def pack(layers: list[Layer]) -> Packed:
    """Lay out a network's layers for the kernel."""
    widths = np.array([len(layer.bias) for layer in layers])
    biases, leaks, influence = np.zeros((3, len(layers), widths.max()))
    onward = np.ones(widths[-1])
    for place, layer in reversed(list(enumerate(layers))):
        units = place, slice(widths[place])
        biases[units], leaks[units] = layer.bias, layer.leak
        influence[units] = np.abs(1 - layer.leak) * onward
        onward = np.sqrt(layer.weights**2 @ onward**2)
    weights = np.concatenate([np.empty(0), *(layer.weights.ravel() for layer in layers[1:])])
    return widths, weights, biases, leaks, influence


@inner
def _edge(polygon: Floats, corner: int) -> tuple[float, float, float, float]:
    """The two ends of the edge that arrives at a corner."""
    return polygon[corner - 1, 0], polygon[corner - 1, 1], polygon[corner, 0], polygon[corner, 1]


@inner
def _ranges(form: Floats, width: int, polygon: Floats, low: Floats, high: Floats) -> None:
    """Write each unit's least and greatest value over a polygon into `low` and `high`."""
    for unit in range(width):
        low[unit], high[unit] = np.inf, -np.inf
    for corner in range(len(polygon)):
        x, y = polygon[corner, 0], polygon[corner, 1]
        for unit in range(width):
            value = form[0, unit] + x * form[1, unit] + y * form[2, unit]
            # Adding 0.0 keeps the compiler from using masked stores, which are much slower.
            low[unit], high[unit] = min(low[unit], value) + 0.0, max(high[unit], value) + 0.0


@inner
def _relax(form: Floats, leak: Floats, low: Floats, high: Floats, out: Floats) -> None:
    """Apply the activation to a form. A unit that changes sign becomes a band around a line."""
    for unit in range(len(leak)):
        least, most = low[unit] - form[3, unit], high[unit] + form[3, unit]
        off, bends = leak[unit], (least < 0) & (most > 0)
        chord, straight = (most - off * least) / (most - least), 1.0 if least >= 0 else off
        slope = chord if bends else straight
        middle = (off - slope) * least / 2 if bends else 0.0
        out[0, unit] = slope * form[0, unit] + middle
        out[1, unit], out[2, unit] = slope * form[1, unit], slope * form[2, unit]
        out[3, unit] = abs(slope) * form[3, unit] + abs(middle)


@inner
def _multiply(form: Floats, weights: Floats, bias: Floats, live: Ints, out: Floats) -> None:
    """Apply a linear layer to a form. `live` is scratch space.

    Most units are off, and few have an error. The others are added four at a time.
    """
    width, count = len(bias), 0
    if width < _NARROW:
        for unit in range(width):
            constant, by_x, by_y, error = bias[unit], 0.0, 0.0, 0.0
            for source in range(len(weights) // width):
                weight = weights[np.uint64(source * width + unit)]
                constant += weight * form[0, source]
                by_x, by_y = by_x + weight * form[1, source], by_y + weight * form[2, source]
                error += abs(weight) * form[3, source]
            out[0, unit], out[1, unit], out[2, unit], out[3, unit] = constant, by_x, by_y, error
        return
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
            for u in range(width if abs(a) + abs(b) + abs(c) + abs(d) > 0 else 0):
                total[u] += a * first[u] + b * second[u] + c * third[u] + d * fourth[u]


@inner
def _lead(scores: Floats, first: int, second: int, x: float, y: float) -> float:
    """The first class's score minus the second's, at a point."""
    by_x, by_y = scores[1, first] - scores[1, second], scores[2, first] - scores[2, second]
    return scores[0, first] - scores[0, second] + x * by_x + y * by_y


@inner
def _winner(scores: Floats, x: float, y: float, tie: float) -> int:
    """The class that wins at a point. Each is set back by `tie` from the one before it."""
    best = 0
    for rival in range(1, scores.shape[1]):
        if _lead(scores, rival, best, x, y) > (rival - best) * tie:
            best = rival
    return best


@inner
def _wins_all(
    scores: Floats, best: int, errors: Floats, weights: Floats, polygon: Floats, margin: float
) -> bool:
    """Whether `best` leads by `margin` all over a polygon, whatever the hidden units' errors."""
    sources, classes = len(errors), len(weights) // len(errors)
    for rival in range(classes):
        if rival == best:
            continue
        needed = margin
        for source in range(sources):
            first = source * classes
            needed += errors[source] * abs(weights[first + best] - weights[first + rival])
        for corner in range(len(polygon)):
            if _lead(scores, best, rival, polygon[corner, 0], polygon[corner, 1]) <= needed:
                return False
    return True


@inner
def _half(polygon: Floats, constant: float, by_x: float, by_y: float, out: Floats) -> int:
    """Write the part of a polygon where an affine function is positive, and count its corners."""
    count = 0
    for corner in range(len(polygon)):
        x0, y0, x1, y1 = _edge(polygon, corner)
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
def _add_tie(
    scores: Floats, pair: tuple[int, int], polygon: Floats, tie: float, margin: float, out: Outline
) -> None:
    """Add the segment on which two classes tie and lead. The corners run anticlockwise."""
    xa = ya = xb = yb = np.nan
    right, left = pair
    for corner in range(len(polygon)):
        x0, y0, x1, y1 = _edge(polygon, corner)
        before = _lead(scores, right, left, x0, y0) + (left - right) * tie
        after = _lead(scores, right, left, x1, y1) + (left - right) * tie
        if (before > 0) != (after > 0):
            share = before / (before - after)
            x, y = x0 + share * (x1 - x0), y0 + share * (y1 - y0)
            xa, ya, xb, yb = (x, y, xb, yb) if after > 0 else (xa, ya, x, y)
    if np.isnan(xa):
        return
    for rival in range(scores.shape[1]):
        if rival in pair:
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
    out.append((xa, ya, xb, yb, min(margin / slope, _FARTHEST), float(right), float(left)))
    # A class's outline goes on along the top, from or to the left corner.
    if ya == HIGH:
        out.append((LOW, HIGH, xa, HIGH, 0.0, float(right), float(left)))
    if yb == HIGH:
        out.append((xb, HIGH, LOW, HIGH, 0.0, float(right), float(left)))


@compiled
def _add_boundary(scores: Floats, polygon: Floats, tie: float, margin: float, out: Outline) -> None:
    """Add the boundary within a polygon on which the scores are affine.

    Where scores all but tie and do not cross, a segment has the same class on both sides.
    """
    best = _winner(scores, polygon[0, 0], polygon[0, 1], tie)
    mixed, classes = False, scores.shape[1]
    for corner in range(1, len(polygon)):
        mixed |= _winner(scores, polygon[corner, 0], polygon[corner, 1], tie) != best
    for first in range(classes if mixed else 0):
        for second in range(first + 1, classes):
            _add_tie(scores, (first, second), polygon, tie, margin, out)
    for rival in range(0 if mixed else classes):
        for corner in range(len(polygon)):
            x0, y0, x1, y1 = _edge(polygon, corner)
            if tie < 2 * abs(_lead(scores, best, rival, x1, y1)) < margin:
                if 2 * abs(_lead(scores, best, rival, x0, y0)) >= margin:
                    x0, y0 = x1, y1
                out.append((x0, y0, x1, y1, -2 * LOW, float(best), float(best)))


@compiled
def trace_squares(
    first: Floats, directions: Floats, ties: Floats, margins: Floats, net: Packed, budget: float
) -> tuple[Array, Ints, Ints, float]:
    """Find the boundary in each square.

    `first` has the first layer's inputs at each square's origin, and `directions` their slopes. A
    lead under a square's `margins` may be lost to rounding.

    Returns all segments, their number in each square, the class at each square's top right corner,
    and the multiplications that it took. That count is inf if it stopped early, having passed the
    budget.
    """
    widths, weights, biases, leaks, influence = net
    last, widest, depth = len(widths) - 1, biases.shape[1], widths.sum() + 8
    classes, at = widths[last], np.zeros(len(widths) + 1, dtype=np.int64)
    for layer in range(1, last + 1):
        at[layer + 1] = at[layer] + widths[layer - 1] * widths[layer]
    exact = np.zeros((last + 1, 4, widest))
    bounded, active = np.zeros((4, widest)), np.zeros((4, widest))
    low, high, live = np.empty(widest), np.empty(widest), np.empty(widest, dtype=np.int64)
    # A stack of polygons. Each split adds one polygon and at most one corner.
    corners, current = np.empty((depth * 16, 2)), np.empty((2 * depth, 2))
    starts, layers = np.zeros(depth + 1, dtype=np.int64), np.zeros(depth, dtype=np.int64)
    outline = [(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)]  # This one only gives the list its type.
    counts, tops, work = np.zeros(len(first), np.int64), np.zeros(len(first), np.int64), 0.0

    for square in range(len(first)):
        for unit in range(widths[0]):
            by_x, by_y = directions[0, unit], directions[1, unit]
            exact[0, 0, unit] = first[square, unit] + _SHIFT * (by_x + by_y / np.e)
            exact[0, 1, unit], exact[0, 2, unit] = by_x, by_y
        corners[:4] = LOW
        corners[1, 0] = corners[2, 0] = corners[2, 1] = corners[3, 1] = HIGH
        starts[1], layers[0], waiting, before = 4, 0, 1, len(outline)
        while waiting:
            waiting -= 1
            layer, size, has_top = layers[waiting], starts[waiting + 1] - starts[waiting], False
            is_full = max(waiting + 2, size) > depth or starts[waiting] + 4 * size > len(corners)
            if is_full or work > budget:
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
                    worth = beyond * influence[layer, unit] * (beyond > _ON_THE_LINE * scale)
                    if worth > most:
                        split, most = unit, worth
                work += 40 * widths[layer]
                if split >= 0:
                    break
                for unit in range(widths[layer]):
                    leak = leaks[layer, unit]
                    slope = 1.0 if low[unit] + high[unit] > 0 else leak
                    for part in range(4):
                        active[part, unit] = slope * form[part, unit]
                layer += 1
                matrix = weights[at[layer] : at[layer + 1]]
                _multiply(active, matrix, biases[layer, : widths[layer]], live, exact[layer])
                work += len(matrix)

            if split < 0:
                scores = exact[last, :, :classes]
                _add_boundary(scores, polygon, ties[square], margins[square], outline)
                work += 20 * classes * classes
                if has_top:
                    tops[square] = _winner(scores, HIGH, HIGH, ties[square])
                continue

            form = exact[layer]
            for later in range(layer + 1, last + 1):
                if later > layer + 1:
                    _ranges(form, widths[later - 1], polygon, low, high)
                _relax(form, leaks[later - 1, : widths[later - 1]], low, high, active)
                matrix = weights[at[later] : at[later + 1]]
                _multiply(active, matrix, biases[later, : widths[later]], live, bounded)
                form, work = bounded, work + len(matrix) + 40 * widths[later - 1]
            best = _winner(bounded[:, :classes], polygon[0, 0], polygon[0, 1], 0.0)
            errors, matrix = active[3, : widths[last - 1]], weights[at[last] : at[last + 1]]
            if _wins_all(bounded, best, errors, matrix, polygon, margins[square]):
                if has_top:
                    tops[square] = best
                continue

            c, x, y = exact[layer, 0, split], exact[layer, 1, split], exact[layer, 2, split]
            for sign in (1.0, -1.0):
                count = _half(polygon, sign * c, sign * x, sign * y, corners[starts[waiting] :])
                starts[waiting + 1], layers[waiting] = starts[waiting] + count, layer
                waiting += 1
        counts[square] = len(outline) - before

    return np.array(outline)[1:], counts, tops, work

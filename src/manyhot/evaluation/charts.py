"""Line charts as inline SVG, which scales, follows the page's colours and needs no script."""

import math
from collections.abc import Mapping, Sequence
from html import escape

Points = Sequence[Sequence[float]]
_WIDTH, _HEIGHT = 360, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 342, 24, 228
_MOST_STEPS = 5  # between an axis's ticks
_MOST_MARKED_POINTS = 20


class _ChartAxis:
    """Runs between round numbers that enclose the values."""

    def __init__(self, values: Sequence[float], start: int, end: int) -> None:
        low, high = min(values), max(values)
        if high - low <= 1e-9 * abs(high):
            low, high = low - (abs(low) or 1) / 10, high + (abs(high) or 1) / 10
        power = 10.0 ** math.floor(math.log10((high - low) / _MOST_STEPS))
        least_step = (high - low) / (_MOST_STEPS + 0.001)  # The excess allows for rounding.
        step = next(power * n for n in (1, 2, 5, 10) if power * n >= least_step)
        steps = range(math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6) + 1)
        self.ticks = [number * step for number in steps]
        self._start, self._end = start, end

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self._start + share * (self._end - self._start), 1)


def line_chart(
    lines: Mapping[str, Points], x_title: str, y_title: str, *, diagonal: bool = False
) -> str:
    """A chart, with a legend if it has several lines. With `diagonal`, both axes match."""
    xs, ys = ([point[axis] for line in lines.values() for point in line] for axis in (0, 1))
    x = _ChartAxis([0, *xs, *(ys if diagonal else [])], _LEFT, _RIGHT)
    y = _ChartAxis([0, *xs, *ys] if diagonal else ys, _BOTTOM, _TOP)
    parts = []
    for tick in x.ticks:
        parts.append(_line("grid", x.place(tick), _TOP, x.place(tick), _BOTTOM))
        parts.append(_text(x.place(tick), _BOTTOM + 16, _short(tick)))
    for tick in y.ticks:
        parts.append(_line("grid", _LEFT, y.place(tick), _RIGHT, y.place(tick)))
        parts.append(_text(_LEFT - 6, y.place(tick) + 4, _short(tick), "end"))
    parts += [_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, x_title), _text(4, 12, y_title, "start")]
    if diagonal:
        parts.append(_line("ideal", _LEFT, _BOTTOM, _RIGHT, _TOP))
    for number, (name, line) in enumerate(lines.items()):
        placed = [(x.place(across), y.place(up)) for across, up in line]
        marks = [f'<polyline points="{" ".join(f"{a},{b}" for a, b in placed)}"/>']
        if len(placed) <= _MOST_MARKED_POINTS:
            marks += [f'<circle cx="{a}" cy="{b}" r="2.5"/>' for a, b in placed]
        if len(lines) > 1:
            marks.append(_text(_RIGHT - 6, _TOP + 16 * (number + 1), name, "end"))
        parts.append(f'<g class="series{number}">{"".join(marks)}</g>')
    label = escape(f"{y_title} against {x_title.lower()}")
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    return f'<svg viewBox="{box}" role="img" aria-label="{label}">{"".join(parts)}</svg>'


def _line(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="{kind}" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _short(value: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"

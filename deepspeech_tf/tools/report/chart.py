"""Line charts over epochs, as inline SVG."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from deepspeech_tf.tools.report.markup import Markup, colour, join, tag

_WIDTH, _HEIGHT = 500, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 486, 12, 190
_MOST_DOTS = 40  # a line of more points shows each only under the pointer
_LOGARITHMIC_FROM = 30  # largest over smallest value


@dataclass(frozen=True)
class Series:
    label: str
    colour: int
    points: Sequence[tuple[float, float | None]]  # (epoch, value); None breaks the line
    dashed: bool = False
    ringed: float | None = None  # an epoch to mark

    @property
    def values(self) -> list[float]:
        return [value for _, value in self.points if value is not None]


def _step(span: float) -> float:
    """The round interval that cuts a span into five parts at most."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * 5.000001 >= span)


def _linear_ticks(values: Sequence[float]) -> list[float]:
    low, high = min(0, *values), max(0, *values)
    step = _step(high - low if high - low > 1e-30 else 1)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(first + 1, math.ceil(high / step - 1e-9)) + 1)]


def _logarithmic_ticks(values: Sequence[float]) -> list[float]:
    first, last = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    if last - first > 3:
        stride = math.ceil((last - first) / 6)
        return [10.0**power for power in range(first, last + stride, stride)]
    ticks = [factor * 10.0**power for power in range(first - 1, last + 1) for factor in (1, 3)]
    low = max(tick for tick in ticks if tick <= min(values))
    high = min(tick for tick in ticks if tick >= max(values))
    return [tick for tick in ticks if low <= tick <= high]


@dataclass(frozen=True)
class _Axes:
    first_epoch: float
    last_epoch: float
    ticks: list[float]
    logarithmic: bool

    def x(self, epoch: float) -> float:
        span = self.last_epoch - self.first_epoch
        share = (epoch - self.first_epoch) / span if span else 0.5
        return round(_LEFT + 10 + share * (_RIGHT - _LEFT - 20), 1)

    def y(self, value: float) -> float:
        ends = (self.ticks[0], value, self.ticks[-1])
        low, at, high = map(math.log, ends) if self.logarithmic else ends
        return round(_BOTTOM - (at - low) / (high - low) * (_BOTTOM - _TOP), 1)

    def draw(self, write: Callable[[float], str]) -> Iterator[Markup]:
        for tick in self.ticks:
            yield tag("path", d=f"M{_LEFT} {self.y(tick)}H{_RIGHT}", class_="grid")
            yield tag("text", write(tick).replace(".0%", "%"), x=_LEFT - 8, y=self.y(tick) + 4, text_anchor="end")
        step = round(_step(max(5, (self.last_epoch - self.first_epoch) / 2)))
        for epoch in range(math.ceil(self.first_epoch / step) * step, int(self.last_epoch) + 1, step):
            yield tag("text", epoch, x=self.x(epoch), y=_BOTTOM + 18, text_anchor="middle")
        yield tag("text", "epoch", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 4, text_anchor="middle")


def _line(series: Series, axes: _Axes, write: Callable[[float], str]) -> Iterator[Markup]:
    for _, stretch in itertools.groupby(series.points, lambda point: point[1] is None):
        known = [(epoch, value) for epoch, value in stretch if value is not None]
        if len(known) > 1:
            points = " ".join(f"{axes.x(epoch)},{axes.y(value)}" for epoch, value in known)
            yield tag("polyline", points=points, class_="dashed" if series.dashed else None)
        for epoch, value in known:
            if epoch == series.ringed:
                yield tag("circle", cx=axes.x(epoch), cy=axes.y(value), r=6.5, class_="ring")
            quiet = len(series.points) > _MOST_DOTS and len(known) > 1
            title = tag("title", f"{series.label}, epoch {epoch:g}: {write(value)}")
            yield tag("circle", title, cx=axes.x(epoch), cy=axes.y(value), r=2.6, class_="quiet" if quiet else None)


def line_chart(
    title: str,
    remark: str,
    series: Sequence[Series],
    write: Callable[[float], str],
    *,
    may_be_log: bool = False,
) -> Markup | None:
    """None if no series has a value. `write` turns a value into its label."""
    series = [each for each in series if each.values]
    if not series:
        return None
    values = [value for each in series for value in each.values]
    epochs = [epoch for each in series for epoch, _ in each.points]
    logarithmic = may_be_log and min(values) > 1e-30 and max(values) > _LOGARITHMIC_FROM * min(values)
    ticks = _logarithmic_ticks(values) if logarithmic else _linear_ticks(values)
    axes = _Axes(min(epochs), max(epochs), ticks, logarithmic)
    lines = (tag("g", _line(each, axes, write), class_=colour(each.colour)) for each in series)
    legend = (
        tag(
            "span",
            tag("i", class_=f"stroke {colour(each.colour)}{' dashed' if each.dashed else ''}"),
            each.label,
            class_="key",
        )
        for each in series
    )
    if logarithmic:
        remark = f"{remark}, log scale" if remark else "log scale"
    return tag(
        "figure",
        tag("figcaption", tag("h3", title), tag("span", remark, class_="note")),
        tag("svg", axes.draw(write), lines, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title),
        tag("div", join(legend), class_="legend"),
        class_="card",
    )

"""Draws the results of encoder_speed.py and train_speed.py as an SVG: a group of bars for each row, on its own scale.

python benchmarks/speed_chart.py ENCODERS.json TRAINING.json > docs/speed.svg
"""

import json
import sys
from collections.abc import Iterable
from html import escape
from pathlib import Path
from statistics import median
from typing import Any

NAMES = {
    "ours": "deepspeech-tf",
    "pytorch": "PyTorch",
    "keras": "stock Keras",
    "coqui": "Coqui STT 1.4",
    "onnxruntime": "onnxruntime",
    "limit": "the limit",
}
_WIDTH, _NAMES_END, _BARS_START, _LONGEST_BAR, _LINE = 760, 180, 188, 510, 17
_OURS, _PEER, _INK = "#1f6feb", "#9aa4af", "#1f2328"


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(words)}</text>'


def name_of(contender: str) -> str:
    """A contender may have its precision after it."""
    who, *precision = contender.split()
    return ", ".join([NAMES[who], *precision])


def in_order(contenders: Iterable[str]) -> list[str]:
    """Those of one precision side by side."""
    return sorted(contenders, key=lambda name: (name.endswith("int8"), name.endswith("bfloat16"), "ours" not in name))


def draw_chart(*results: dict[str, Any]) -> str:
    """Its background is white, so that it can be read on a dark page too."""
    groups: dict[str, dict[str, list[float]]] = {}  # rows with one title share a scale
    for row in (row for each in results for row in each["rows"].values()):
        groups.setdefault(row["title"], {}).update(row["speeds"])
    title, cpu = "Speed, in seconds of audio per second", results[0]["setup"]["CPU"]
    parts = [
        _text(16, 26, title, ' font-size="16" font-weight="bold"'),
        _text(16, 45, f"{cpu}. Medians; a line joins the slowest and the fastest turn. Scales differ by group."),
    ]
    y = 62
    for heading, group in groups.items():
        speeds = {name: group[name] for name in in_order(group) if not name.startswith("limit")}
        scale = _LONGEST_BAR / max(map(max, speeds.values()))
        parts.append(_text(16, y + 12, heading, ' font-weight="bold"'))
        y += _LINE
        for name, values in speeds.items():
            middle, low, high = median(values), _BARS_START + min(values) * scale, _BARS_START + max(values) * scale
            colour = _OURS if name.startswith("ours") else _PEER
            parts += [
                _text(_NAMES_END, y + 12, name_of(name), ' text-anchor="end"'),
                f'<rect x="{_BARS_START}" y="{y}" width="{middle * scale:.1f}" height="14" fill="{colour}"/>',
                f'<path d="M{low:.1f} {y + 7}H{high:.1f}" stroke="{_INK}"/>',
                _text(high + 6, y + 12, f"{middle:,.{0 if middle >= 100 else 1}f}"),
            ]
            y += _LINE
        y += 12
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y}" viewBox="0 0 {_WIDTH} {y}" '
            f'role="img" font-family="sans-serif" font-size="12" fill="{_INK}">',
            f"<title>{title}</title>",
            f'<rect width="{_WIDTH}" height="{y}" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    print(draw_chart(*(json.loads(Path(path).read_text()) for path in sys.argv[1:])), end="")

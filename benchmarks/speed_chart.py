"""Draws train_speed.py's results as an SVG: a group of bars for each network, each group on its own scale."""

from html import escape
from statistics import median
from typing import Any

NAMES = {
    "ours": "deepspeech-tf",
    "pytorch": "PyTorch",
    "keras": "stock Keras",
    "coqui": "Coqui STT 1.4",
    "limit": "the limit",
}
_WIDTH, _NAMES_END, _BARS_START, _LONGEST_BAR, _LINE = 760, 300, 308, 390, 19
_OURS, _PEER, _INK = "#1f6feb", "#9aa4af", "#1f2328"


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(words)}</text>'


def draw_chart(rows: list[dict[str, Any]], cpu: str) -> str:
    """Its background is white, so that it can be read on a dark page too."""
    title = "Training speed, in seconds of audio per second"
    parts = [
        _text(16, 26, title, ' font-size="16" font-weight="bold"'),
        _text(
            16, 45, f"{cpu}. Medians; a line joins the slowest and the fastest epoch. Each network has its own scale."
        ),
    ]
    y = 62
    for row in rows:
        speeds = {name: values for name, values in row["speeds"].items() if name != "limit"}
        scale = _LONGEST_BAR / max(map(max, speeds.values()))
        parts.append(_text(16, y + 12, row["title"], ' font-weight="bold"'))
        for name, values in speeds.items():
            middle, low, high = median(values), _BARS_START + min(values) * scale, _BARS_START + max(values) * scale
            colour = _OURS if name == "ours" else _PEER
            parts += [
                _text(_NAMES_END, y + 12, NAMES[name], ' text-anchor="end"'),
                f'<rect x="{_BARS_START}" y="{y}" width="{middle * scale:.1f}" height="15" fill="{colour}"/>',
                f'<path d="M{low:.1f} {y + 7.5}H{high:.1f}" stroke="{_INK}"/>',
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

"""Draws each plot of figures.toml as an SVG file beside it. Needs Python 3.11 or later."""

import tomllib
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import NotRequired, TypedDict


class Panel(TypedDict):
    title: str
    values: list[str]
    bars: NotRequired[list[str]]
    spreads: NotRequired[list[int]]
    ratio: NotRequired[str]


class Plot(TypedDict):
    title: str
    bars: list[str]
    panels: list[Panel]


# In pixels. Panels stand in two columns.
MARGIN, COLUMN, ROW, CHARACTER, VALUE_ROOM = 16, 420, 19, 7, 135

# The plot paints its own background, so it is readable whatever the page's is.
STYLE = """
text { font-family: sans-serif; font-size: 12px; fill: #1f2328 }
.title { font-size: 15px } .title, .panel { font-weight: bold }
.faint { fill: #59636e } .card { fill: #fff; stroke: #d1d9e0 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .faint { fill: #9da7b3 } .card { fill: #161b22; stroke: #3d444d }
}
"""


def colour(bar: str) -> str:
    """Blue for KHV, grey for a baseline, and orange for a peer."""
    if "khv" in bar.lower() or bar == "bare metal":
        return "#1683c7"
    return {"VM": "#56b4e9", "native": "#8c8c8c", "no daemon": "#8c8c8c"}.get(bar, "#d55e00")


def number(value: str) -> float:
    return float(value.replace(",", "").replace("k", "e3"))


def draw_panel(panel: Panel, bars: list[str], left: int, top: int, indent: int) -> Iterator[str]:
    """Each panel has a scale of its own, which starts at zero."""
    ratio = f'<tspan class="faint" dx="8">{panel["ratio"]}×</tspan>' if "ratio" in panel else ""
    yield f'<text class="panel" x="{left}" y="{top}">{escape(panel["title"])}{ratio}</text>'
    scale = (COLUMN - indent - VALUE_ROOM) / max(map(number, panel["values"]))
    for row, (bar, value) in enumerate(zip(bars, panel["values"], strict=True)):
        x, y, width = left + indent, top + ROW * (row + 1), max(1, round(number(value) * scale))
        spread = f'<tspan class="faint" dx="6">spread {panel["spreads"][row]}%</tspan>' if "spreads" in panel else ""
        yield f'<text x="{x - 6}" y="{y}" text-anchor="end">{escape(bar)}</text>'
        yield f'<rect x="{x}" y="{y - 11}" width="{width}" height="14" fill="{colour(bar)}"/>'
        yield f'<text x="{x + width + 5}" y="{y}">{value}{spread}</text>'


def draw(plot: Plot) -> str:
    panels = [(panel, panel.get("bars", plot["bars"])) for panel in plot["panels"]]
    indent = CHARACTER * max(len(bar) for _, bars in panels for bar in bars) + 6
    top, shapes = 56, list[str]()
    for first in range(0, len(panels), 2):
        pair = panels[first : first + 2]
        for column, (panel, bars) in enumerate(pair):
            shapes += draw_panel(panel, bars, MARGIN + column * COLUMN, top, indent)
        top += ROW * max(len(bars) for _, bars in pair) + 32
    width, height, title = 2 * (COLUMN + MARGIN), top - MARGIN, escape(plot["title"])
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">',
        f"<title>{title}</title><style>{STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="6"/>',
        f'<text class="title" x="{MARGIN}" y="28">{title}</text>',
        *shapes,
        "</svg>\n",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    folder = Path(__file__).parent
    plots: dict[str, Plot] = tomllib.loads((folder / "figures.toml").read_text("utf-8"))
    for name, plot in plots.items():
        (folder / f"{name}.svg").write_text(draw(plot), "utf-8")

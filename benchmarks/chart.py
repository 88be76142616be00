"""Draws the JSON of llm_gpu.py as an SVG: a decoding step's time over batch sizes, beside the peer and the floor."""

import argparse
import json
import math
from html import escape
from pathlib import Path
from typing import Any

# Mid tones, which show on white and on black alike.
TEXT, OURS, INT4, PEER = "#768390", "#2f81f7", "#2da44e", "#d18616"
WIDTH, HEIGHT, PANEL, LEFT, TOP, BOTTOM = 760, 330, 380, 44, 66, 266
PLOT = PANEL - LEFT - 24
LEGEND = {
    "opsmith, bfloat16": OURS,
    "opsmith, int4": INT4,
    "torch.compile in a CUDA graph": PEER,
    "bfloat16 limit": TEXT,
}
PATHS = "Only Hopper was timed. A T4 runs the sm_75 code, an A100, RTX 30 or 40 sm_8x, and an RTX 50 sm_120."


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = TEXT) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def panel(left: int, model: str, rows: list[dict[str, Any]]) -> list[str]:
    wide, int4 = ([row for row in rows if row["model"] == name] for name in (model, f"{model}, int4"))
    lines = [(wide, "floor_ms", TEXT), (wide, "peer_ms", PEER), (int4, "ms", INT4), (wide, "ms", OURS)]
    slowest = max(row[key] for series, key, _ in lines for row in series)
    step = next(step for step in (0.5, 1, 2, 5, 10, 20, 50, math.inf) if slowest <= 6 * step)
    ticks, widest = math.ceil(slowest / step), math.log2(max(row["size"] for row in wide))

    def x_of(batch: int) -> float:
        return left + PLOT * math.log2(batch) / widest

    def y_of(ms: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * ms / (ticks * step)

    parts = [text(left, TOP - 10, f"{model}'s shape"), text(left + PLOT / 2, BOTTOM + 32, "batch", "middle")]
    parts += [text(x_of(row["size"]), BOTTOM + 16, str(row["size"]), "middle") for row in wide]
    for ms in (tick * step for tick in range(ticks + 1)):
        parts.append(f'<path d="M{left} {y_of(ms):.0f}h{PLOT}" stroke="{TEXT}" stroke-opacity="0.3"/>')
        parts.append(text(left - 6, y_of(ms) + 4, f"{ms:g}", "end"))
    for series, key, colour in (line for line in lines if line[0]):
        points = " ".join(f"{x_of(row['size']):.1f},{y_of(row[key]):.1f}" for row in series)
        style = 'stroke-dasharray="4"' if colour == TEXT else 'stroke-width="2.5"'
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" {style}/>')
    return parts


def draw(report: dict[str, Any]) -> str:
    rows = [row for row in report["rows"] if row["part"] == "batches"]
    title = f"Milliseconds for a decoding step (less is faster). {report['machine'].split(',')[0]}"
    parts = [f"<title>{escape(title)}</title>", text(8, 16, title), text(8, HEIGHT - 8, PATHS)]
    left = 8
    for name, colour in LEGEND.items():
        parts.append(text(left, 34, f"■ {name}", colour=colour))
        left += 30 + 7 * len(name)
    for index, model in enumerate(dict.fromkeys(row["model"].partition(",")[0] for row in rows)):
        parts += panel(LEFT + index * PANEL, model, rows)
    size = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" role="img">'
    return "\n".join([start, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="what llm_gpu.py --json wrote")
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[1] / "docs" / "decoding.svg")
    arguments = parser.parse_args()
    try:
        report = json.loads(arguments.json.read_bytes())
        if report["version"] != 2:
            raise ValueError(f"it has version {report['version']!r}, and 2 is needed")
        chart = draw(report)
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        parser.error(f"{arguments.json} is no report of llm_gpu.py: {error!r}")
    arguments.out.write_text(chart, encoding="utf-8")


if __name__ == "__main__":
    main()

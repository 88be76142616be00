"""Draws the JSON of decode_llama_gpu.py as an SVG: how near each case comes to the memory's limit."""

import argparse
import json
from html import escape
from pathlib import Path
from typing import Any

# Mid tones, which show on white and on black alike.
TEXT, OURS, PEER = "#768390", "#2f81f7", "#d18616"
WIDTH, LEFT, FULL_BAR, TOP, ROW = 720, 230, 400, 50, 26


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = TEXT) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def bar(y: float, height: int, share: float, colour: str) -> str:
    return f'<rect x="{LEFT}" y="{y:.0f}" width="{share * FULL_BAR:.1f}" height="{height}" fill="{colour}"/>'


def draw(report: dict[str, Any]) -> str:
    bandwidth, rows = report["copy_gb_per_s"], report["rows"]
    bottom = TOP + ROW * len(rows)
    title = f"Decoding as a share of copy bandwidth, {bandwidth:,.0f} GB/s"
    parts = [f"<title>{title}</title>", text(8, 16, f"{title}. {report['machine'].split(',')[0]}")]
    parts.append(text(LEFT, TOP - 10, "■ opsmith, with its time for a token", colour=OURS))
    for percent in range(0, 101, 25):
        x = LEFT + FULL_BAR * percent // 100
        parts.append(f'<path d="M{x} {TOP}V{bottom}" stroke="{TEXT}" stroke-opacity="0.3"/>')
        parts.append(text(x, bottom + 16, f"{percent}%", "middle"))
    peers = set()
    for index, row in enumerate(rows):
        y, floor_ms = TOP + ROW * index, row["bytes"] / bandwidth / 1e6
        share = floor_ms / row["ms"]
        parts += [text(LEFT - 8, y + 15, row["case"], "end"), bar(y + 4, 13, share, OURS)]
        parts.append(text(LEFT + share * FULL_BAR + 6, y + 15, f"{row['ms']:.2f} ms"))
        # The other peer is opsmith in bf16, which has a row of its own.
        if row["peer"] is not None and row["peer"].endswith("graph"):
            peers.add(row["peer"])
            parts.append(bar(y + 18, 5, floor_ms / row["peer_ms"], PEER))
    parts += [text(LEFT + 250, TOP - 10, f"■ torch, {peer}", colour=PEER) for peer in peers]
    size = f'width="{WIDTH}" height="{bottom + 24}" viewBox="0 0 {WIDTH} {bottom + 24}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" role="img">'
    return "\n".join([start, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="what decode_llama_gpu.py --json wrote")
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[1] / "docs" / "decoding.svg")
    arguments = parser.parse_args()
    try:
        report = json.loads(arguments.json.read_bytes())
        if report["version"] != 1:
            raise ValueError(f"it has version {report['version']!r}, and 1 is needed")
        chart = draw(report)
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        parser.error(f"{arguments.json} is no report of decode_llama_gpu.py: {error!r}")
    arguments.out.write_text(chart, encoding="utf-8")


if __name__ == "__main__":
    main()

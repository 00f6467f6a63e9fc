"""Draw each workload's speedup over the best peer, from the file that `python -m benchmarks --json` writes."""

import argparse
import json
import math
from html import escape
from pathlib import Path
from statistics import geometric_mean

WIDTH, LEFT, RIGHT, TOP, ROW = 760, 170, 150, 62, 22
INK, WIN, LOSS = "#777f89", "#2f81f7", "#db6d28"  # each stands out on a white page and on a black one


def chart(record: dict) -> str:
    """Bars start from 1x on a scale of logarithms, so that half as fast looks as bad as twice as fast looks good."""
    rows = [(w["speedups"]["plait vs best peer"], w["workload"], w["best_peer"]) for w in record["workloads"]]
    rows = sorted((row for row in rows if row[0]), reverse=True)
    if not rows:
        raise ValueError("no workload was run on both plait and a peer")
    low, high = min(0, math.floor(math.log2(rows[-1][0]))), max(1, math.ceil(math.log2(rows[0][0])))
    bottom = TOP + ROW * len(rows)

    def place(ratio: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * (math.log2(ratio) - low) / (high - low), 1)

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'

    title = f"Plait's speed over the fastest peer's: geometric mean {geometric_mean(row[0] for row in rows):.2f}x"
    parts = [f"<title>{escape(title)}</title>", text(0, 18, title, 'font-size="15" font-weight="bold"')]
    parts.append(text(0, 38, record["about"]["hardware"]))
    for ratio in (2.0**power for power in range(low, high + 1)):
        line = f"M{place(ratio)} {TOP - 6}V{bottom}"
        parts.append(f'<path d="{line}" stroke="{INK}" stroke-opacity="{1 if ratio == 1 else 0.25}"/>')
        parts.append(text(place(ratio), bottom + 16, f"{ratio:g}x", 'text-anchor="middle"'))
    for number, (ratio, name, peer) in enumerate(rows):
        y, (start, end) = TOP + ROW * number, sorted([place(1), place(ratio)])
        colour = WIN if ratio >= 1 else LOSS
        parts.append(f'<rect x="{start}" y="{y}" width="{max(1, end - start):.1f}" height="15" fill="{colour}"/>')
        parts.append(text(LEFT - 10, y + 12, name.replace("_", " "), 'text-anchor="end"'))
        parts.append(text(end + 6, y + 12, f"{ratio:.2f}x {peer}"))
    size = f'width="{WIDTH}" height="{bottom + 24}" viewBox="0 0 {WIDTH} {bottom + 24}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="{INK}">'
    return "\n".join([head, *parts, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, metavar="RESULTS.json")
    parser.add_argument("picture", type=Path, metavar="OUT.svg")
    arguments = parser.parse_args()
    try:
        arguments.picture.write_text(chart(json.loads(arguments.results.read_text())))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    except (KeyError, TypeError):
        parser.error(f"{arguments.results} was not written by `python -m benchmarks --json`")


if __name__ == "__main__":
    main()

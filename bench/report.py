"""Rewrites the tables and the chart of docs/performance.md from bench/results."""

import json
import re
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from floors import floor_us

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/performance.md"
Results = dict[str, dict[str, Any]]


def read(name: str) -> Results:
    results: Results = json.loads((ROOT / f"bench/results/{name}.json").read_text())
    return results


def table(rows: Results) -> str:
    def cells(name: str, row: dict[str, Any]) -> dict[str, str]:
        times = {
            key: f"{row[key]:,.{int(row[key] < 1000)}f}" if key in row else ""
            for key in ("ours_us", "peer_us", "portable_us")
        }
        return {
            "Row": f"`{name}`",
            "Tokens": f"{row['tokens']:,}",
            "Inlay, µs": times["ours_us"],
            "Peer, µs": times["peer_us"],
            "Speed-up": f"{row['peer_us'] / row['ours_us']:.2f}" if "peer_us" in row else "",
            "Portable, µs": times["portable_us"],
            "Error": f"{row['error']:.1e}",
            "Peer's error": f"{row['peer_error']:.1e}" if "peer_error" in row else "",
        }

    return markdown([cells(name, row) for name, row in rows.items()]) if rows else "No figures are recorded.\n"


def precision_table(rows: Results) -> str:
    def cells(row: dict[str, Any]) -> dict[str, str]:
        return {
            "Precision": row["precision"],
            "Speed": f"{rows['mbert-64x512']['ours_us'] / row['ours_us']:.2f}",
            "Weights, MiB": f"{row['weights_bytes'] / 2**20:.0f}",
            "Workspace, KiB a token": f"{row['workspace_bytes_per_token'] / 1024:.1f}",
            "1 − least cosine": f"{1 - row['least_cosine']:.1e}",
            "Shared of the top 10": f"{row['shared_of_top_10']:.2f}",
        }

    chosen = [row for row in rows.values() if "least_cosine" in row]
    return markdown([cells(row) for row in sorted(chosen, key=lambda row: -row["least_cosine"])])


def markdown(lines: list[dict[str, str]]) -> str:
    titles = [title for title in lines[0] if any(line[title] for line in lines)]
    grid = [titles, ["---", *["--:"] * (len(titles) - 1)], *([line[title] for title in titles] for line in lines)]
    return "".join(f"| {' | '.join(line)} |\n" for line in grid)


def page() -> str:
    """The page, with the table between <!-- FILE PREFIX --> and <!-- end --> made from the rows so named."""

    def fill(match: re.Match[str]) -> str:
        rows = {name: row for name, row in read(match[2]).items() if name.startswith(match[3])}
        made = precision_table(read(match[2])) if match[3] == "precisions" else table(rows)
        return f"{match[1]}\n{made}<!-- end -->"

    return re.sub(r"(<!-- (\w+) (\S+) -->).*?<!-- end -->", fill, PAGE.read_text(encoding="utf-8"), flags=re.DOTALL)


def draw(rows: Results, path: Path) -> None:
    rows = {name: row for name, row in rows.items() if "peer_us" in row}
    peers = [row["peer_us"] / row["ours_us"] for row in rows.values()]
    floors = [floor_us(name, row) / row["ours_us"] for name, row in rows.items()]
    figure = Figure((8, 1.3 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.hlines(list(rows), floors, [max(peer, 1) for peer in peers], color="#d0d0d0", zorder=0)
    for label, ratios, color, marker, side in [
        ("The floor", floors, "#666666", "|", -1),
        ("Inlay", [1.0] * len(rows), "#2a7f9e", "o", 0),
        ("The peer", peers, "#c8622b", "s", 1),
    ]:
        axes.scatter(ratios, list(rows), color=color, marker=marker, label=label)
        for place, ratio in enumerate(ratios if side else []):
            axes.annotate(
                f"{ratio:.2f}",
                (ratio, place),
                (17 * side, 0),
                textcoords="offset points",
                ha="center",
                va="center",
                size=8,
            )
    ticks = [0.1, 0.2, 0.5, 1, 2, 5, 10]
    axes.set(xscale="log", xlabel="Time over Inlay's, on an H100", ylim=(len(rows) - 0.4, -0.6))
    axes.set_xticks(ticks, map(str, ticks))
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "inlay"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    draw(read("h100"), ROOT / "docs/performance.svg")

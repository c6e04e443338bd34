"""Rewrites the tables of docs/performance.md and the README, and the chart, from bench/results."""

import json
import math
import re
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from floors import floor_us

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "docs/performance.md", ROOT / "docs/speculation.md", ROOT / "README.md"]
Results = dict[str, dict[str, Any]]
# By a pattern for the start of their rows' names.
FAMILIES = {
    "lm-": ("Language models", "llama.cpp"),
    "mbert-": ("ModernBERT", "`torch.compile` with FlashAttention-2"),
    "flux-(?=step|patch)": ("A step of FLUX.1", "compiled diffusers"),
    "flux-(vae|t5)": ("FLUX.1's VAE and T5", "compiled diffusers and transformers"),
    "flux-(fp8|bf16|dll|portable)": ("A FLUX block", "`torch.compile` with cuDNN"),
    "gdn-": ("Gated DeltaNet", "vLLM, flash-linear-attention"),
    "ssd-": ("Mamba-2", "mamba-ssm, vLLM"),
    "m3-": ("Mamba-3", "mamba-ssm, mamba-rs"),
}


def read(name: str) -> Results:
    results: Results = json.loads((ROOT / f"bench/results/{name}.json").read_text())
    if "flux-bf16-4608" in results:
        row = results["flux-bf16-4608"]
        results["flux-portable-4608"] = {
            "tokens": row["tokens"],
            "ours_us": row["portable_us"],
            "error": row["portable_error"],
        }
    return results


def fastest_peer(name: str) -> dict[str, Any]:
    """A precision that has no peer of its own takes that of FP8 if it has 8 bits, or else that of f16."""
    peers = read("h100-fastest")
    candidates = [name, name.replace("int8", "fp8"), re.sub("^mbert-(bf16|int8|fp8)", "mbert", name)]
    return next((peers[candidate] for candidate in candidates if candidate in peers), {})


def fastest_us(name: str, row: dict[str, Any]) -> float | None:
    """Of the fastest peer and the usual one."""
    return min(filter(None, [fastest_peer(name).get("us"), row.get("peer_us")]), default=None)


def has_floor(name: str, row: dict[str, Any]) -> bool:
    return not re.search("cpu|^image-", name) and (fastest_us(name, row) is not None or "floor_us" in row)


def table(rows: Results) -> str:
    def time(us: float | None) -> str:
        return "" if us is None else f"{us:,.{int(us < 1000)}f}"

    def cells(name: str, row: dict[str, Any]) -> dict[str, str]:
        ours, usual, fastest = row["ours_us"], row.get("peer_us"), fastest_peer(name)
        mark = "†" if fastest.get("recorded") else ""
        return {
            "Row": f"`{name}`",
            "Tokens": f"{row['tokens']:,}",
            "Inlay, µs": time(ours),
            "Fastest peer, µs": f"{fastest['peer']}: {time(fastest['us'])}{mark}" if fastest else "",
            "Speed-up": f"{fastest['us'] / ours:.2f}" if fastest else "",
            "Usual peer, µs": time(usual),
            "Speed-up over it": f"{usual / ours:.2f}" if usual else "",
            "Share of the floor": f"{floor_us(name, row) / ours:.2f}" if has_floor(name, row) else "",
            "Portable, µs": time(row.get("portable_us")),
            "Error": f"{row['error']:.1e}",
            "Usual peer's error": f"{row['peer_error']:.1e}" if "peer_error" in row else "",
        }

    return markdown([cells(name, row) for name, row in rows.items()]) if rows else "No figures are recorded.\n"


def summary_table(rows: Results) -> str:
    def cells(prefix: str, family: str, usual_peer: str) -> dict[str, str]:
        own = {name: row for name, row in rows.items() if re.match(prefix, name) and "text" not in name}
        ratios = {name: us / row["ours_us"] for name, row in own.items() if (us := fastest_us(name, row))}
        usual = [row["peer_us"] / row["ours_us"] for row in own.values() if "peer_us" in row] or [*ratios.values()]
        worst, best = (
            f"{ratios[name]:.2f} (`{name.partition('-')[2]}`)"
            for name in (pick(ratios, key=ratios.__getitem__) for pick in (min, max))
        )
        return {
            "Family": family,
            "Worst": worst,
            "Best": best,
            "What most people run": f"{usual_peer}: {min(usual):.1f} to {max(usual):.1f}",
        }

    recorded = [prefix for prefix in FAMILIES if any(re.match(prefix, name) for name in rows)]
    return markdown([cells(prefix, *FAMILIES[prefix]) for prefix in recorded])


def precision_table(rows: Results) -> str:
    def cells(row: dict[str, Any]) -> dict[str, str]:
        return {
            "Precision": row["precision"],
            "Speed": f"{rows['mbert-64x512']['ours_us'] / row['ours_us']:.2f}",
            "Weights, MiB": f"{row['weights_bytes'] / 2**20:.0f}",
            "Load, ms": f"{row['load_us'] / 1000:.0f}",
            "Workspace, KiB a token": f"{row['workspace_bytes_per_token'] / 1024:.1f}",
            "1 − least cosine": f"{1 - row['least_cosine']:.1e}",
            "Shared of the top 10": f"{row['shared_of_top_10']:.2f}",
        }

    chosen = [row for row in rows.values() if "least_cosine" in row]
    return markdown([cells(row) for row in sorted(chosen, key=lambda row: -row["least_cosine"])])


def drafts_table(rows: Results) -> str:
    def cells(row: dict[str, Any]) -> dict[str, str]:
        return {
            "Hardware": row["hardware"],
            "Drafts": str(row["drafts"]),
            "Accepted": f"{row['accepted']} of {row['verified']}",
            "Tokens a second": f"{1e6 * row['tokens'] / row['ours_us']:,.0f}",
            "Without drafts": f"{1e6 * row['tokens'] / row['plain_us']:,.0f}",
            "Speed-up": f"{row['plain_us'] / row['ours_us']:.2f}",
        }

    return markdown([cells(row) for row in rows.values()]) if rows else "No figures are recorded.\n"


def agents_table(rows: Results) -> str:
    def cells(row: dict[str, Any]) -> dict[str, str]:
        return {
            "Threads": str(row["threads"]),
            "Step, µs": f"{row['ours_us']:,.0f}",
            "Its products alone, µs": f"{row['peer']}: {row['peer_us']:,.0f}",
            "Step over products": f"{row['ours_us'] / row['peer_us']:.2f}",
            "Error": f"{row['error']:.1e}",
        }

    chosen = [row for name, row in rows.items() if name.startswith("agents-")]
    return markdown([cells(row) for row in chosen]) if chosen else "No figures are recorded.\n"


def images_table(rows: Results) -> str:
    def cells(name: str, row: dict[str, Any]) -> dict[str, str]:
        return {
            "Row": f"`{name}`",
            "Inlay, s": f"{row['ours_us'] / 1e6:.2f}",
            "diffusers, s": f"{row['peer_us'] / 1e6:.2f}",
            "Inlay, GiB": f"{row['ours_bytes'] / 2**30:.1f}",
            "diffusers, GiB": f"{row['peer_bytes'] / 2**30:.1f}",
            "Error": f"{row['error']:.1e}",
            "diffusers' error": f"{row['peer_error']:.1e}",
        }

    chosen = [cells(name, row) for name, row in rows.items() if name.startswith("image-")]
    return markdown(chosen) if chosen else "No figures are recorded.\n"


def markdown(lines: list[dict[str, str]]) -> str:
    titles = [title for title in lines[0] if any(line[title] for line in lines)]
    grid = [titles, ["---", *["--:"] * (len(titles) - 1)], *([line[title] for title in titles] for line in lines)]
    return "".join(f"| {' | '.join(line)} |\n" for line in grid)


def page(path: Path) -> str:
    """The page, with the table between <!-- FILE PATTERN --> and <!-- end --> made from the rows so named."""

    def fill(match: re.Match[str]) -> str:
        specials = {
            "precisions": precision_table,
            "summary": summary_table,
            "drafts": drafts_table,
            "agents": agents_table,
            "images": images_table,
        }
        results, special = read(match[2]), specials.get(match[3])
        rows = {name: row for name, row in results.items() if re.match(match[3], name)}
        return f"{match[1]}\n{special(results) if special else table(rows)}<!-- end -->"

    return re.sub(r"(<!-- (\w+) (\S+) -->).*?<!-- end -->", fill, path.read_text(encoding="utf-8"), flags=re.DOTALL)


def draw(rows: Results, path: Path) -> None:
    rows = {
        name: row
        for prefix in FAMILIES
        for name, row in rows.items()
        if re.match(prefix, name) and has_floor(name, row)
    }
    peers = [(fastest_us(name, row) or math.nan) / row["ours_us"] for name, row in rows.items()]
    floors = [floor_us(name, row) / row["ours_us"] for name, row in rows.items()]
    figure = Figure((8, 1.3 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.hlines(list(rows), floors, [max(1, peer) for peer in peers], color="#d0d0d0", zorder=0)
    for label, ratios, color, marker, side in [
        ("The floor", floors, "#666666", "|", -1),
        ("Inlay", [1.0] * len(rows), "#2a7f9e", "o", 0),
        ("The fastest peer", peers, "#c8622b", "s", 1),
    ]:
        axes.scatter(ratios, list(rows), color=color, marker=marker, label=label)
        for place, ratio in enumerate(ratios if side else []):
            if math.isnan(ratio):
                continue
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
    for each in PAGES:
        each.write_text(page(each), encoding="utf-8")
    draw(read("h100"), ROOT / "docs/performance.svg")

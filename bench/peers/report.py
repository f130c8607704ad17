"""Results as a Markdown table and an SVG chart. Every ratio is Covey's speed over the other's."""

import math
from html import escape

from targets import PEERS, Result


def number(value: float) -> str:
    """Three significant digits."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def label(contender: str) -> str:
    return PEERS.get(contender) or ("Covey" if contender == "covey" else f"`{contender}`")


def ratio(result: Result, other: str | None) -> float | None:
    if other not in result.figures or "covey" not in result.figures:
        return None
    quotient = result.figures["covey"] / result.figures[other]
    return quotient if result.target.unit == "GB/s" else 1 / quotient


def best_peer(result: Result) -> str | None:
    best = max if result.target.unit == "GB/s" else min
    peers = [peer for peer in result.target.peers if peer in result.figures]
    return best(peers, key=result.figures.__getitem__) if peers else None


def times(value: float | None) -> str:
    return "" if value is None else f"{number(value)}x"


def verdict(result: Result) -> tuple[str, bool | None]:
    """The target in words, and whether it is met: None if a figure that decides it is missing."""
    target = result.target
    if target.limit is not None:
        covey = result.figures.get("covey")
        return f"{number(target.limit)} at most", None if covey is None else covey <= target.limit
    other = "floor" if target.floor else label(target.rival) if target.rival else "best peer"
    words = f"{target.factor:.3g}x {other}"
    reached = ratio(result, target.floor or target.rival or best_peer(result))
    if reached is None:
        return words, None
    if reached < target.factor:
        return words, False
    decided = target.floor or target.rival or set(target.peers) <= set(result.figures)
    return words, True if decided else None


def table_row(result: Result) -> list[str]:
    def shown(contenders: tuple[str | None, ...]) -> str:
        present = [each for each in contenders if each in result.figures]
        return ", ".join(f"{label(each)} {number(result.figures[each])}" for each in present)

    target = result.target
    words, met = verdict(result)
    return [
        f"`{target.workload}` ({target.unit})",
        number(result.figures["covey"]) if "covey" in result.figures else "not run",
        shown(target.peers),
        times(ratio(result, best_peer(result))),
        shown((target.floor, *target.beside)),
        times(ratio(result, target.floor)),
        words,
        {True: "yes", False: "**no**", None: "unknown"}[met],
    ]


def markdown(results: list[Result], machine: str, versions: dict[str, str]) -> str:
    head = ["Workload", "Covey", "Peers", "To best peer", "Floor", "To floor", "Target", "Met"]
    rows = [head, ["---", "--:", "---", "--:", "---", "--:", "---", "---"]]
    lines = [f"| {' | '.join(row)} |" for row in rows + [table_row(each) for each in results]]
    lines += ["", "A ratio is Covey's speed over the other's: above 1, Covey is ahead.", ""]
    lines.append(f"Machine: {machine}.")
    if versions:
        named = (f"{PEERS[p].removesuffix(' ' + v)} {v}" for p, v in versions.items())
        lines.append(f"Peers: {', '.join(named)}.")
    missing = [
        f"- `{result.target.workload}`, {label(contender)}: {reason}"
        for result in results
        for contender, reason in result.reasons.items()
    ]
    if missing:
        lines += ["", "Not measured:", "", *missing]
    return "\n".join(lines) + "\n"


WIDTH, LEFT, RIGHT, TOP, ROW, GAP = 820, 290, 70, 64, 17, 9
AHEAD, BEHIND, FLOOR = "#2166ac", "#d6604d", "#8c8c8c"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def chart(results: list[Result]) -> str:
    """A bar for each ratio, on a logarithmic axis, growing left or right from 1."""
    bars = []
    y, labels = TOP, []
    for result in results:
        others = (*result.target.peers, result.target.floor)
        ratios = [(other, value) for other in others if (value := ratio(result, other))]
        if ratios:
            labels.append(text(12, y + 12, result.target.workload, 'font-weight="bold"'))
            bars += [(y + row * ROW, other, value) for row, (other, value) in enumerate(ratios)]
            y += len(ratios) * ROW + GAP

    powers = [math.log10(value) for _, _, value in bars]
    low, high = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))

    def x_of(value: float) -> float:
        return LEFT + (math.log10(value) - low) / (high - low) * (WIDTH - LEFT - RIGHT)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 8}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(12, 24, "Covey's speed over each peer's, and over the raw floor", 'font-size="16"'),
        *labels,
    ]
    for power in range(low, high + 1):
        x, colour = x_of(10.0**power), "#222" if power == 0 else "#ddd"
        parts.append(f'<path d="M{x:.1f} {TOP - 6}V{y}" stroke="{colour}"/>')
        parts.append(text(x, TOP - 12, times(10.0**power), 'text-anchor="middle"'))
    for top, other, value in bars:
        left, right = sorted((x_of(1), x_of(value)))
        colour = FLOOR if other not in PEERS else AHEAD if value >= 1 else BEHIND
        parts.append(text(LEFT - 8, top + 12, PEERS.get(other or "", "floor"), 'text-anchor="end"'))
        parts.append(
            f'<rect x="{left:.1f}" y="{top + 2}" width="{right - left:.1f}" height="{ROW - 4}" '
            f'fill="{colour}"/>'
        )
        parts.append(text(right + 5, top + 12, times(value)))
    return "\n".join([*parts, "</svg>"]) + "\n"

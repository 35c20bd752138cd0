"""A bar chart of ratios and their targets, as SVG."""

from html import escape

LEFT, WIDTH, ROW, TOP = 190, 480, 26, 44


def bars(title: str, peer: str, rows: list[tuple[str, float, float | None]]) -> str:
    """Each row is a name, a ratio, and its target if it has one."""
    scale = WIDTH / max(max(ratio, target or 0) for _, ratio, target in rows)
    bottom = TOP + ROW * len(rows)
    size = f'width="{LEFT + WIDTH + 60}" height="{bottom + 30}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
        f'<text x="10" y="24" font-weight="bold">{escape(title)}</text>',
    ]

    def mark(ratio: float, top: int, end: int, style: str) -> None:
        x = f"{LEFT + ratio * scale:.0f}"
        parts.append(f'<line x1="{x}" x2="{x}" y1="{top}" y2="{end}" {style}/>')

    for nth, (name, ratio, target) in enumerate(rows):
        y, length = TOP + ROW * nth, ratio * scale
        after = LEFT + max(ratio, target or 0, 1) * scale + 6
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="18" fill="#4878a8"/>',
            f'<text x="{after:.0f}" y="{y + 14}">{ratio:.1f}</text>',
        ]
        if target:
            mark(target, y - 2, y + 20, 'stroke="#c04020" stroke-width="3"')
    mark(1, TOP - 6, bottom, 'stroke="black" stroke-dasharray="3"')
    legend = f"The dashed line is {escape(peer)}, and the red marks are the targets."
    parts += [f'<text x="{LEFT}" y="{bottom + 18}">{legend}</text>', "</svg>\n"]
    return "\n".join(parts)

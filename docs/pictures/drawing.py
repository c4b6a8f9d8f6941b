"""The few SVG shapes of the manual's pictures, in middle tones that read on light and dark pages alike."""

from html import escape

INK = "#737b85"
BLUE, TEAL, ORANGE, PURPLE, RED = "#3f83d8", "#1f9e89", "#d9822b", "#9a6fd6", "#dc5457"

Point = tuple[float, float]


class Drawing:
    def __init__(self, width: int, height: int, title: str) -> None:
        self.parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            f'role="img" font-family="Helvetica, Arial, DejaVu Sans, sans-serif" font-size="13" fill="{INK}">',
            f"<title>{escape(title)}</title>",
        ]

    def text(self, at: Point, words: str, anchor: str = "middle", colour: str = INK, heading: bool = False) -> None:
        style = ' font-size="16" font-weight="bold"' if heading else ""
        place = f'x="{at[0]:.1f}" y="{at[1]:.1f}" text-anchor="{anchor}"'
        self.parts.append(f'<text {place} fill="{colour}"{style}>{escape(words)}</text>')

    def box(self, left: float, top: float, width: float, height: float, colour: str, opacity: float = 1) -> None:
        self.parts.append(
            f'<rect x="{left:.1f}" y="{top:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}" '
            f'opacity="{opacity}"/>'
        )

    def line(self, points: list[Point], colour: str = INK, width: float = 1) -> None:
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        self.parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>')

    def dot(self, at: Point, colour: str) -> None:
        self.parts.append(f'<circle cx="{at[0]:.1f}" cy="{at[1]:.1f}" r="3" fill="{colour}"/>')

    def svg(self) -> str:
        return "\n".join([*self.parts, "</svg>\n"])

"""Draws a terminal's screen as SVG, for the docs.

    tmux capture-pane -p -e -N | python3 scripts/terminal_svg.py > docs/top.svg
"""

import html
import re
import sys
from dataclasses import dataclass

CELL_WIDTH, CELL_HEIGHT, MARGIN = 8.4, 18, 12
BACKGROUND, FOREGROUND = "#1b1f24", "#d8dee4"
COLOURS = {1: "#ff7b72", 2: "#56d364"}


@dataclass
class Pen:
    colour: str = FOREGROUND
    is_bold: bool = False
    is_reversed: bool = False

    def apply(self, codes: list[int]) -> None:
        while codes:
            code = codes.pop(0)
            if code in (0, 39):
                self.colour = FOREGROUND
            if code in (0, 1, 22):
                self.is_bold = code == 1
            if code in (0, 7, 27):
                self.is_reversed = code == 7
            if 30 <= code <= 38:
                self.colour = COLOURS.get(codes[1] if code == 38 else code - 30, FOREGROUND)
                codes = codes[2:] if code == 38 else codes

    def draw(self, text: str, column: int, row: int) -> str:
        x, y, width = MARGIN + column * CELL_WIDTH, MARGIN + row * CELL_HEIGHT, len(text) * CELL_WIDTH
        shapes = ""
        if self.is_reversed:
            shapes = f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{CELL_HEIGHT}" fill="{self.colour}"/>'
        style = f'fill="{BACKGROUND if self.is_reversed else self.colour}"' + ' font-weight="bold"' * self.is_bold
        # Each phrase has its own place, so that columns line up in any font.
        for phrase in re.finditer(r"\S+(?: \S+)*", text):
            place = f'x="{x + phrase.start() * CELL_WIDTH:.1f}" y="{y + 14}"'
            length = f'textLength="{len(phrase[0]) * CELL_WIDTH:.1f}"'
            shapes += f"<text {place} {length} {style}>{html.escape(phrase[0])}</text>"
        return shapes


def main() -> None:
    pen, rows, columns = Pen(), [], 0
    for row, line in enumerate(sys.stdin.read().splitlines()):
        column, shapes = 0, ""
        for index, part in enumerate(re.split(r"\x1b\[([\d;]*)m", line)):
            if index % 2:
                pen.apply([int(code or 0) for code in part.split(";")])
            elif part:
                shapes += pen.draw(part, column, row)
                column += len(part)
        rows.append(shapes)
        columns = max(columns, column)
    size = f'width="{columns * CELL_WIDTH + 2 * MARGIN:.0f}" height="{len(rows) * CELL_HEIGHT + 2 * MARGIN}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="14">')
    print(f'<rect {size} rx="6" fill="{BACKGROUND}"/>', *filter(None, rows), "</svg>", sep="\n")


if __name__ == "__main__":
    main()

"""Draw docs/throughput.svg from the table of OpenVINO ratios in docs/performance.md."""

from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, UNIT, BAR, GAP = 210, 200, 12, 10  # pixels
TIMES = "\N{MULTIPLICATION SIGN}"
COLOURS = ["#31688e", "#35b779", "#e08a1e", "#a8507c"]  # one for each column of ratios

section = (DOCS / "performance.md").read_text().partition("## Throughput")[2]
table = next(paragraph for paragraph in section.split("\n\n") if paragraph.startswith("|"))
titles, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines())
shapes = ['<text x="10" y="20" font-weight="bold">Speed as a multiple of OpenVINO GenAI\'s (the line)</text>']
top = 30
for title, colour in zip(titles[4:], COLOURS, strict=True):
    shapes.append(f'<text x="{LEFT}" y="{top + 10}" fill="{colour}">■ {title.replace("`", "")}</text>')
    top += 16
first = top = top + GAP
for model, job, _count, _floor, *cells in rows:
    shapes.append(f'<text x="{LEFT - 8}" y="{top + 2 * BAR + 4}" text-anchor="end">{model}, {job}</text>')
    for cell, colour in zip(cells, COLOURS, strict=True):
        ratio = cell.partition(TIMES)[0]
        width = float(ratio) * UNIT
        shapes += [
            f'<rect x="{LEFT}" y="{top}" width="{width:.0f}" height="{BAR - 1}" fill="{colour}"/>',
            f'<text x="{LEFT + max(width, UNIT) + 6:.0f}" y="{top + 10}" font-size="11">{ratio}{TIMES}</text>',
        ]
        top += BAR
    top += GAP
shapes.append(f'<path d="M{LEFT + UNIT} {first - 4}V{top}" stroke="black" stroke-dasharray="3"/>')
size = f'width="{LEFT + 3 * UNIT}" height="{top + GAP}"'
opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
(DOCS / "throughput.svg").write_text(
    "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"]), "utf-8"
)

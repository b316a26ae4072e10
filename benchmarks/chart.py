"""Draw docs/throughput.svg from the table of OpenVINO ratios in docs/performance.md."""

from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, UNIT, ROW = 330, 150, 22  # pixels
COLOURS = {"float32": "#31688e", "bfloat16": "#35b779", "int8": "#e08a1e"}

table = [
    [cell.strip() for cell in line.split("|")[1:-1]]
    for line in (DOCS / "performance.md").read_text().splitlines()
]
rows = [cells for cells in table if len(cells) >= 8 and cells[1] in COLOURS and cells[7]]
shapes = ['<text x="10" y="20" font-weight="bold">Speed as a multiple of OpenVINO GenAI\'s (the line)</text>']
for index, (model, precision, job, count, *_, ratio) in enumerate(cells[:8] for cells in rows):
    top, width = 35 + index * ROW, float(ratio.rstrip("x")) * UNIT
    shapes += [
        f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{model}, {precision}, {job}, {count} rows</text>',
        f'<rect x="{LEFT}" y="{top}" width="{width:.0f}" height="{ROW - 5}" fill="{COLOURS[precision]}"/>',
        f'<text x="{LEFT + max(width, UNIT) + 6:.0f}" y="{top + 13}">{ratio}</text>',
    ]
height = 45 + len(rows) * ROW
shapes.append(f'<path d="M{LEFT + UNIT} 30V{height - 10}" stroke="black" stroke-dasharray="3"/>')
size = f'width="{LEFT + 3 * UNIT}" height="{height}"'
opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
(DOCS / "throughput.svg").write_text(
    "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
)

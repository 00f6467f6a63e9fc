"""A model's graph as SVG. Each inner graph has a numbered panel of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

from plait.cli.layout import Box, arrange
from plait.cli.output import printable
from plait.core.graph import Graph, Node
from plait.core.value import Value
from plait.formats.graph_encoding.encoder import live_nodes
from plait.formats.model import Model

_HEIGHT, _PITCH, _MARGIN, _LETTER, _MAX_LETTERS = 38, 66, 24, 7.3, 44
_COLOURS = {"input": "#cfe8d5", "output": "#f8d9c4", "state": "#fbf0c2", "graph": "#e3d7f4", "view": "#f3f4f6"}
_COLOURS["op"] = "#d7e6f7"


@dataclass(frozen=True)
class _Label:
    kind: str
    title: str
    detail: str
    hint: str = ""

    @property
    def lines(self) -> list[str]:
        texts = map(printable, (self.title, self.detail))
        return [text if len(text) <= _MAX_LETTERS else text[: _MAX_LETTERS - 1] + "…" for text in texts]


@dataclass(frozen=True)
class _Panel:
    title: str
    graph: Graph
    inputs: Sequence[tuple[str, str]] = ()
    """The kind and the name of each, as for `outputs`. By default they are numbered."""
    outputs: Sequence[tuple[str, str]] = ()


def draw(model: Model) -> str:
    program = model.program()
    names = {cell: model.variable(cell)[0] or "state" for cell in program.reads}
    inputs = [("input", name) for name in model.inputs] + [("state", names[cell]) for cell in program.reads]
    inputs += [("view", "constant")] * len(program.constants)
    outputs = [("output", name) for name in model.outputs] + [("state", f"new {names[c]}") for c in program.writes]
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "monospace", "font-size": "12"})
    SubElement(svg, "rect", width="100%", height="100%", fill="white")
    panels, width, height = [_Panel("model", program.graph, inputs, outputs)], 0, 0
    for panel in panels:  # which grows as inner graphs are met
        group = SubElement(svg, "g", transform=f"translate({_MARGIN} {height + 2 * _MARGIN})")
        SubElement(group, "text", {"y": "-18", "font-weight": "bold"}).text = panel.title
        labels = _labels(panel, panels)
        rows = arrange(list(labels))
        for box in [box for row in rows for box in row]:
            _draw_edges(group, box)
        for box, label in labels.items():
            _draw_box(group, box, label)
        right = max([len(panel.title) * _LETTER, *[row[-1].x + row[-1].width / 2 for row in rows if row]])
        width, height = max(width, round(right) + 2 * _MARGIN), height + len(rows) * _PITCH + 2 * _MARGIN
    svg.attrib |= {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    return tostring(svg, "unicode")


def _labels(panel: _Panel, panels: list[_Panel]) -> dict[Box, _Label]:
    labels: dict[Box, _Label] = {}
    makers: dict[Value, Box] = {}

    def add(label: _Label, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        box = Box(max(map(len, label.lines)) * _LETTER + 16, list(dict.fromkeys(makers[value] for value in inputs)))
        labels[box] = label
        makers.update(dict.fromkeys(outputs, box))

    graph = panel.graph
    for n, value in enumerate(graph.inputs):
        add(_Label(*(panel.inputs[n] if panel.inputs else ("input", f"input {n}")), str(value.spec)), [], [value])
    for node in live_nodes(graph):
        add(_label_of(node, panels), node.inputs, node.outputs)
    for n, value in enumerate(graph.outputs):
        add(_Label(*(panel.outputs[n] if panel.outputs else ("output", f"output {n}")), str(value.spec)), [value], [])
    return labels


def _label_of(node: Node, panels: list[_Panel]) -> _Label:
    title, settings = node.op.name, []
    for key, attr in node.attrs.items():
        inner = [each for each in (attr if isinstance(attr, tuple) else [attr]) if isinstance(each, Graph)]
        for n, graph in enumerate(inner):
            title += f" #{len(panels)}"
            panels.append(_Panel(f"#{len(panels)}: {node.op.name} {key}" + f"[{n}]" * (len(inner) > 1), graph))
        settings += [] if inner else [f"{key}={attr}"]
    title += f" {node.attrs['fill']}" if node.op.name == "full" else ""
    kind = "graph" if node.subgraphs else "view" if node.op.is_view else "op"
    detail = ", ".join(str(value.spec) for value in node.outputs)
    return _Label(kind, title, detail, " ".join([*settings, node.line or ""]))


def _draw_edges(group: Element, box: Box) -> None:
    top = box.row * _PITCH
    for n, source in enumerate(sorted(box.sources, key=lambda source: source.x)):
        x, start = box.x + (n + 1) / (len(box.sources) + 1) * box.width - box.width / 2, top - _PITCH + _HEIGHT
        middle = (start + top) // 2
        end = "m-3 -5l3 5l3 -5" if box.width else f"v{_HEIGHT}"
        path = f"M{source.x:.0f} {start}C{source.x:.0f} {middle} {x:.0f} {middle - 6} {x:.0f} {top}{end}"
        SubElement(group, "path", d=path, fill="none", stroke="#667085")


def _draw_box(parent: Element, box: Box, label: _Label) -> None:
    place = f"translate({box.x:.0f} {box.row * _PITCH})"
    group = SubElement(parent, "g", {"transform": place, "text-anchor": "middle"})
    SubElement(group, "title").text = printable(f"{label.title} {label.detail} {label.hint}".strip()[:2000])
    frame = {"x": f"{-box.width / 2:.0f}", "width": f"{box.width:.0f}", "height": str(_HEIGHT), "rx": "6"}
    SubElement(group, "rect", frame, fill=_COLOURS[label.kind], stroke="#98a2b3")
    title, detail = label.lines
    SubElement(group, "text", {"y": "16", "font-weight": "bold"}).text = title
    SubElement(group, "text", y="31", fill="#475467").text = detail

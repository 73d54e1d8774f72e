"""Reads the manual's code samples, and shows a graph as docs/passes.md does."""

import operator
import re
import textwrap
from pathlib import Path

import torch
from torch.fx import Node

from attnpass import Report
from attnpass.backend import Backend
from tests.harness import assert_same

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NPU_PASSES = ["cross_attention_fusion", "absorb_transposes"]


def blocks(text, language):
    """The code of each block, after enough empty lines for a traceback to give the line of the page."""
    found = re.finditer(rf"^( *)```{language}\n(.*?)^\1```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2]) for match in found]


def pass_sections():
    """The page's opening, and the text under each heading."""
    opening, *parts = re.split(r"^## (.*)\n", (ROOT / "docs" / "passes.md").read_text(encoding="utf-8"), flags=re.M)
    return opening, dict(zip(parts[::2], parts[1::2], strict=True))


def expression(value):
    """Nested calls, which do not depend on the names that a torch release gives to nodes."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(expression, value))})"
    if not isinstance(value, Node):
        return ":" if value == slice(None) else repr(value)
    if value.op == "placeholder":
        return value.name.lower().removeprefix("l_").removesuffix("_")
    if value.target is operator.getitem:
        return f"{expression(value.args[0])}[{expression(value.args[1]).strip('()')}]"
    args = list(value.args)
    while args[-1] is None:
        args.pop()
    keywords = [f"{name}={expression(x)}" for name, x in value.kwargs.items() if x not in (None, 0)]
    arguments = [*map(expression, args), *keywords]
    if value.op == "call_method":
        return f"{arguments[0]}.{value.target}({', '.join(arguments[1:])})"
    name = value.target.__name__.removesuffix(".default").replace("scaled_dot_product_attention", "sdpa")
    return f"{name}({', '.join(arguments)})"


def check_pass_section(name, device="cpu", **options):
    opening, sections = pass_sections()
    namespace, lines, report = {}, [], Report()
    exec("\n".join(blocks(opening + sections[name], "python")), namespace)
    attend, inputs = namespace["attend"], namespace["inputs"]

    def show(label, graph):
        (result,) = graph.graph.output_node().args[0]
        lines.append(textwrap.fill(f"{label:8}{expression(result)}", 110, subsequent_indent=" " * 12))

    def backend(graph, example_inputs, **settings):
        show("before:", graph)
        compiled = Backend(report)(graph, example_inputs, **settings)
        show("after:", graph)
        return compiled

    options = {"passes": [name], "compiler": "eager", "strict": True, **options}
    out = torch.compile(attend, backend=backend, fullgraph=True, options=options)(*(x.to(device) for x in inputs))
    assert report.sites[0].rewrites == [name]
    assert_same(out.cpu(), attend(*inputs) * (inputs[3][:, None, :, None] if name == "skip_padded_queries" else 1))
    (shown,) = blocks(sections[name], "text")
    assert shown.strip() == "\n".join(lines), "docs/passes.md should show:\n" + "\n".join(lines)

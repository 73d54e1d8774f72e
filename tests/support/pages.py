"""Reads the manual's code samples, and shows a graph as docs/passes.md does."""

import functools
import inspect
import operator
import re
import textwrap
from pathlib import Path

import torch
from torch.fx import Node

from attnpass import Report
from attnpass.backend import Backend
from tests.harness import assert_same

ROOT = Path(__file__).parents[2]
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


def expression(value, names):
    """Nested calls, which do not depend on the names that a torch release gives to nodes."""
    show = functools.partial(expression, names=names)
    if isinstance(value, list | tuple):
        return f"({', '.join(map(show, value))})"
    if not isinstance(value, Node):
        return ":" if value == slice(None) else repr(value)
    if value.op == "placeholder":
        return names[value]
    if value.target is operator.getitem:
        return f"{show(value.args[0])}[{show(value.args[1]).strip('()')}]"
    args = list(value.args)
    while args[-1] is None:
        args.pop()
    keywords = [f"{name}={show(x)}" for name, x in value.kwargs.items() if x not in (None, 0)]
    arguments = [*map(show, args), *keywords]
    if value.op == "call_method":
        return f"{arguments[0]}.{value.target}({', '.join(arguments[1:])})"
    name = value.target.__name__.removesuffix(".default").replace("scaled_dot_product_attention", "sdpa")
    return f"{name}({', '.join(arguments)})"


def check_pass_section(name, device="cpu", **options):
    opening, sections = pass_sections()
    namespace, lines, report = {}, [], Report()
    exec("\n".join(blocks(opening + sections[name], "python")), namespace)
    attend, inputs = namespace["attend"], namespace["inputs"]
    given = dict(zip(inspect.signature(attend).parameters, (x.to(device) for x in inputs), strict=True))

    def show(label, graph, names):
        if name.endswith("_tokens"):
            (layer,) = graph.graph.find_nodes(op="call_function", target=torch.nn.functional.linear)
            shape = re.sub(r"u\d+", "live", str(tuple(layer.args[0].meta["example_value"].shape)))
            return lines.append(f"{label:8}linear on {shape}")
        (result,) = graph.graph.output_node().args[0]
        return lines.append(textwrap.fill(f"{label:8}{expression(result, names)}", 110, subsequent_indent=" " * 12))

    def backend(graph, example_inputs, **settings):
        parameters = (next(name for name in given if given[name] is x) for x in example_inputs)
        names = dict(zip(graph.graph.find_nodes(op="placeholder"), parameters, strict=True))
        show("before:", graph, names)
        compiled = Backend(report)(graph, example_inputs, **settings)
        show("after:", graph, names)
        return compiled

    options = {"passes": [name], "compiler": "eager", "strict": True, **options}
    out = torch.compile(attend, backend=backend, fullgraph=True, options=options)(*given.values())
    assert report.sites[0].rewrites == [name]
    real = inputs[-1].view(2, *[1] * (out.dim() - 3), -1, 1) if name.startswith("skip_padded") else 1
    assert_same(out.cpu(), attend(*inputs) * real)
    (shown,) = blocks(sections[name], "text")
    assert shown.strip() == "\n".join(lines), "docs/passes.md should show:\n" + "\n".join(lines)

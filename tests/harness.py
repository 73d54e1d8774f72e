"""Compiles a function with attnpass, and compares it with eager."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

import attnpass
from attnpass import compat
from attnpass.backend import Backend

TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}


class Compiled:
    """`function` under attnpass, with its sites and rewritten graphs.

    Inductor takes seconds, so by default the rewritten graph goes to aot_eager. It is strict unless told otherwise.
    """

    def __init__(self, function, *, dynamic=None, fullgraph=True, **options):
        self.report, self.graphs = attnpass.Report(), []
        backend = Backend(self.report)

        def recording(graph, inputs, **settings):
            compiled = backend(graph, inputs, **settings)
            self.graphs.append(graph)
            return compiled

        options = {"compiler": "aot_eager", "strict": True, **options}
        self.wrapped = torch.compile(function, backend=recording, dynamic=dynamic, fullgraph=fullgraph, options=options)

    def __call__(self, *args, **kwargs):
        return self.wrapped(*args, **kwargs)

    @property
    def sites(self):
        return self.report.sites

    @property
    def site(self):
        (only,) = self.sites
        return only

    def nodes(self):
        modules = (module for graph in self.graphs for module in graph.modules() if hasattr(module, "graph"))
        return [node for module in modules for node in module.graph.nodes]

    def count(self, target):
        return sum(node.target == target for node in self.nodes())

    def largest_tensor(self):
        """The most elements that the rewritten graphs hold in any tensor that they compute."""
        values = [
            node.meta.get("example_value")
            for graph in self.graphs
            for node in graph.graph.nodes
            if node.op.startswith("call")
        ]
        values = [x for x in values if isinstance(x, torch.Tensor) and not compat.is_transformed(x)]
        return max(x.untyped_storage().nbytes() // x.itemsize for x in values)


def assert_same(got, want):
    for ours, eagers in zip(tree_leaves(got), tree_leaves(want), strict=True):
        tolerance = TOLERANCE.get(getattr(eagers, "dtype", None), 0)
        torch.testing.assert_close(ours, eagers, atol=tolerance, rtol=tolerance, equal_nan=True)


def with_gradients(function, *args):
    """The function's result on copies of `args`, and the gradients of those that require one."""

    def copy(x):
        return x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x

    args = tree_map(copy, args)
    result = function(*args)
    inputs = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.requires_grad]
    outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not inputs:
        return result, ()
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(x.shape, generator=generator).to(x) for x in outputs]
    return result, torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)


def check(function, *args, expect=None, refusal=None, **options):
    """Assert that outputs and gradients equal eager's, and return the compiled function.

    `expect` names the kernel that must take every site, or lists one for each. `refusal` is a part of the reason
    why none takes any. Without one of them a test could compare eager with eager.
    """

    compiled = Compiled(function, **{"strict": refusal is None, **options})
    assert_same(with_gradients(compiled, *args), with_gradients(function, *args))
    kernels = [site.kernel for site in compiled.sites]
    assert (expect is None) != (refusal is None), "State the kernel or the refusal."
    if refusal is None:
        assert kernels == ([expect] * max(len(kernels), 1) if isinstance(expect, str) else expect), compiled.report
    else:
        assert set(kernels) == {None}, compiled.report
        assert all(refusal in " ".join(site.declined) for site in compiled.sites), compiled.report
    return compiled


def qkv(queries=70, keys=None, batch=2, heads=4, kv_heads=None, size=16, value_size=None, **options):
    keys, kv_heads = keys or queries, kv_heads or heads
    shapes = [(heads, queries, size), (kv_heads, keys, size), (kv_heads, keys, value_size or size)]
    return [torch.randn(batch, *shape, **options) for shape in shapes]


def positions(query, key):
    """Query indices as a column and key indices as a row."""
    return torch.arange(query.size(-2))[:, None], torch.arange(key.size(-2))


def padding(*lengths, total=70):
    """A boolean [batch, total] mask that keeps each row's first tokens."""
    return torch.arange(total) < torch.tensor(lengths)[:, None]

"""If eager can run a program, we give its gradients: what backward reads, who sees it, and its own derivative."""

import traceback

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import attnpass
from attnpass.graph.operators import SNAPSHOT
from tests.fuzz.habits import overwriting
from tests.harness import Compiled, assert_same, check, qkv, with_gradients
from tests.support.extensions import _unregistered  # noqa: F401

FUTURE = torch.ones(70, 70).triu(1) > 0
ROUTES = {
    "cpu_flash": {},
    "sliced_sdpa": {"kernels": ["sliced_sdpa"]},
    "sdpa": {"kernels": ["sdpa"]},
    "gpu_flash": {"kernels": ["gpu_flash"], "target": "cuda"},
    "textbook": {"kernels": ["textbook"]},
}


@pytest.fixture(autouse=True)
def _textbook(_unregistered):  # noqa: F811
    @attnpass.register_kernel
    def textbook(query, key, value, scale, bias):
        return (query @ key.mT * scale + (0 if bias is None else bias)).softmax(-1) @ value


def causal(q, k, v):
    return (q @ k.mT / 4).masked_fill(FUTURE, -torch.inf).softmax(-1) @ v


def grouped(q, k, v):
    return causal(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))


def assert_same_around(habit, function, inputs, kernel, **options):
    compiled = Compiled(function, **ROUTES[kernel] | options)
    assert_same(with_gradients(habit(compiled), *inputs), with_gradients(habit(function), *inputs))
    assert compiled.site.kernel == kernel
    return compiled


@pytest.mark.parametrize(
    ("kernel", "compiler"), [*((kernel, "aot_eager") for kernel in ROUTES), ("cpu_flash", "inductor")]
)
def test_k_and_v_may_be_overwritten_once_eager_has_repeated_them(kernel, compiler):
    inputs = qkv(kv_heads=2, requires_grad=True)
    assert_same_around(lambda f: overwriting(f, [1, 2]), grouped, inputs, kernel, compiler=compiler)


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa", "gpu_flash", "textbook"])
@pytest.mark.parametrize("learned", [False, True])
def test_a_bias_may_be_overwritten(kernel, learned):
    def attend(q, k, v, bias):
        return (q @ k.mT / 4 + bias.expand(2, 4, 70, 70)).softmax(-1) @ v

    inputs = *qkv(requires_grad=True), torch.randn(70, 70, requires_grad=learned)
    compiled = assert_same_around(lambda f: overwriting(f, [3]), attend, inputs, kernel)
    copies = [node.meta["example_value"] for node in compiled.nodes() if node.target is SNAPSHOT]
    assert max(copy.numel() for copy in copies) < 2 * 4 * 70 * 70


def test_a_returned_cache_may_be_overwritten():
    def attend(q, k, v):
        k, v = k * 2, v * 2
        return grouped(q, k, v).sum(1), k.detach(), v.detach()

    def evicting(function):
        def run(*args):
            out, *cache = function(*args)
            for x in cache:
                x.zero_()
            return out

        return run

    assert_same_around(evicting, attend, qkv(kv_heads=2, requires_grad=True), "cpu_flash")


@pytest.mark.parametrize(
    ("kernel", "ending", "compiler"),
    [
        *((kernel, lambda out: out, "aot_eager") for kernel in ROUTES),
        ("cpu_flash", lambda out: out.flatten(0, 1), "inductor"),
        ("cpu_flash", lambda out: out.clone(), "inductor"),
    ],
)
def test_the_output_may_be_changed_in_place(kernel, ending, compiler):
    def changing(function):
        return lambda *args: function(*args).mul_(3)

    inputs = qkv(requires_grad=True)
    assert_same_around(changing, lambda *x: ending(causal(*x)), inputs, kernel, compiler=compiler)


def test_nothing_is_copied_that_eager_keeps_or_no_caller_holds():
    inputs = qkv(requires_grad=True)
    assert not check(lambda *x: sdpa(*x, ~FUTURE), *inputs, expect="cpu_flash").count(SNAPSHOT)
    assert not check(lambda *x: causal(*(y * 2 for y in x)) + 1, *inputs, expect="cpu_flash").count(SNAPSHOT)
    assert not check(causal, *qkv(), expect="cpu_flash").count(SNAPSHOT)


@pytest.mark.parametrize("kernel", ROUTES)
def test_a_checkpoint_around_compiled_code(kernel):
    def checkpointed(function):
        return lambda *args: checkpoint(function, *args, use_reentrant=False)

    assert_same_around(checkpointed, causal, qkv(requires_grad=True), kernel)


@pytest.mark.parametrize("kernel", ["sliced_sdpa", "textbook"])
def test_no_hook_or_mode_sees_a_graph_being_built(kernel, tmp_path):
    seen = []

    def see(x):
        if any("/attnpass/" in frame.filename for frame in traceback.extract_stack()):
            seen.append(x)
        return x

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if not torch.compiler.is_dynamo_compiling():
                list(map(see, (x for x in tree_leaves(args) if isinstance(x, FakeTensor))))
            return function(*args, **(kwargs or {}))

    compiled = Compiled(causal, compiler="eager", dump_dir=tmp_path, **ROUTES[kernel])
    with torch.autograd.graph.saved_tensors_hooks(see, lambda x: x), Watching():
        out = compiled(*qkv(requires_grad=True))
    assert compiled.site.kernel == kernel
    assert not any(isinstance(x, FakeTensor) for x in seen)
    seen.clear()
    with torch.autograd.graph.saved_tensors_hooks(see, lambda x: x):
        out.sum().backward()
    assert not seen


def emptied(q, k, v):
    return (q @ k.mT + (FUTURE | (torch.arange(70) < 5)) * torch.finfo().min).softmax(-1) @ v


@pytest.mark.parametrize("kernel", ROUTES)
@pytest.mark.parametrize("function", [causal, emptied])
@pytest.mark.parametrize("by", ["queries", "a later factor"])
def test_a_second_derivative_is_eagers_or_raises(kernel, function, by):
    q, k, v = qkv(requires_grad=True)
    factor = torch.randn(16, requires_grad=True)

    def second_derivative(attend):
        (first,) = torch.autograd.grad((attend(q, k, v) * factor).sum(), k, create_graph=True)
        return torch.autograd.grad(first.square().mean() + q.sum() + factor.sum(), q if by == "queries" else factor)

    compiled = Compiled(function, compiler="eager", **ROUTES[kernel])
    try:
        ours = second_derivative(compiled)
    except RuntimeError as error:
        assert "derivative" in str(error)
    else:
        assert_same(ours, second_derivative(function))
    assert compiled.site.kernel == kernel


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa"])
def test_create_graph_alone_gives_the_first_derivative(kernel):
    inputs, compiled = qkv(requires_grad=True), Compiled(causal, compiler="eager", **ROUTES[kernel])
    ours, eagers = (torch.autograd.grad(f(*inputs).sum(), inputs, create_graph=True) for f in (compiled, causal))
    assert_same(ours, eagers)
    assert compiled.site.kernel == kernel


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa"])
def test_an_empty_rows_nan_stays_out_of_a_bias_that_was_never_added(kernel):
    def attend(q, k, v, bias, keep):
        return (q @ k.mT + torch.where(keep, bias, -torch.inf)).softmax(-1) @ v

    keep = torch.ones(70, 70, dtype=torch.bool).tril(-1)
    compiled = Compiled(attend, kernels=[kernel])
    _, gradients = with_gradients(compiled, *qkv(), torch.randn(70, 70, requires_grad=True), keep)
    assert compiled.site.kernel == kernel
    assert not gradients[0][~keep].any()

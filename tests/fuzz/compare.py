"""Runs one random program under attnpass and in eager."""

import warnings

import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

import attnpass
from tests.fuzz.programs import write_program
from tests.harness import TOLERANCE, Compiled, with_gradients


def run_seed(seed, compiler="eager"):
    """Returns the kernel that ran, or why there was nothing to compare."""
    torch.compiler.reset()
    program = write_program(seed)
    function = program.function()
    options = {"compiler": compiler, "kernels": [program.kernel], "strict": False}
    compiled = Compiled(function, dynamic=program.dynamic, fullgraph=False, **options)
    calls = list(program.calls())
    for inputs in calls:
        try:
            want = with_gradients(function, *inputs)
        except RuntimeError:
            return "eager refuses"
        with warnings.catch_warnings():
            warnings.simplefilter("error", attnpass.AttnpassWarning)
            try:
                got = with_gradients(compiled, *inputs)
            except Exception:
                if _stock_fails(function, program, compiler, inputs):
                    return "torch refuses"
                raise
        _compare(got, want, lambda inputs=inputs: with_gradients(function, *map(_widened, inputs)), program)
    if len(compiled.graphs) > 1:
        assert len(compiled.graphs) <= _stock_graphs(function, program, compiler, calls), "an extra recompile"
    return str(compiled.sites[0].kernel) if compiled.sites else "not found"


def _stock_fails(function, program, compiler, inputs):
    torch.compiler.reset()
    try:
        with_gradients(torch.compile(function, backend=compiler, dynamic=program.dynamic), *inputs)
    except Exception:
        return True
    return False


def _stock_graphs(function, program, compiler, calls):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    stock = torch.compile(function, backend=counter, dynamic=program.dynamic)
    for inputs in calls:
        with_gradients(stock, *inputs)
    return counter.frame_count


def _widened(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def _compare(got, want, reference, program):
    """We must be close to eager or, where eager rounds a lot, within twice its error against float64."""
    # float32 keeps three decimals of a score that lies beside -10000, in eager and here.
    coarse = program.dtype == torch.float32 and ("-10000.0" in program.source or "-1e4" in program.source)
    for position, (ours, eagers) in enumerate(zip(tree_leaves(got), tree_leaves(want), strict=True)):
        assert (ours.shape, ours.dtype) == (eagers.shape, eagers.dtype)
        if position >= len(tree_leaves(got[0])):
            # A NaN gradient may spread less far than in eager, where it also reaches the keys that we skip.
            ours = ours.where(eagers.isfinite(), eagers)
        assert torch.equal(ours.isnan(), eagers.isnan()), f"NaNs differ in result {position}"
        ours, eagers = (x.detach().double().nan_to_num(0, 0, 0) for x in (ours, eagers))
        allowed = (3e-3 if coarse else TOLERANCE[program.dtype]) * max(1, eagers.abs().max())
        if (difference := (ours - eagers).abs().max()) > allowed:
            exact = tree_leaves(reference())[position].detach().nan_to_num(0, 0, 0)
            rounding = (eagers - exact).abs().max()
            within_contract = rounding < 10 * allowed and (ours - exact).abs().max() <= 2 * rounding
            assert within_contract, f"result {position} is off by {difference:.2g}; eager by {rounding:.2g}"

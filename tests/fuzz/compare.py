"""Runs one random program under attnpass and in eager."""

import warnings

import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

import attnpass
from tests.fuzz.habits import reused_buffers
from tests.harness import TOLERANCE, Compiled


def run_program(program, compiler="eager"):
    """Returns the kernel that ran, or why there was nothing to compare."""
    torch.compiler.reset()
    function = program.function()
    options = {"compiler": compiler, "kernels": [program.kernel], "strict": False}
    compiled = Compiled(function, dynamic=program.dynamic, fullgraph=False, **options)
    calls = list(program.calls())

    def compare(rival, inputs, want):
        got = program.habit(rival, inputs, function)
        _compare(got, want, lambda: program.habit(function, tuple(map(_widened, inputs)), function), program)

    for inputs in calls:
        try:
            want = program.habit(function, inputs, function)
        except RuntimeError:
            return "eager refuses"
        with warnings.catch_warnings():
            warnings.simplefilter("error", attnpass.AttnpassWarning)
            try:
                compare(compiled, inputs, want)
            except Exception as error:
                # A wrong value is ours to answer for, unless it comes from a buffer that stock torch keeps too.
                if (
                    isinstance(error, Mismatch)
                    and program.habit is not reused_buffers
                    and any(x.kernel for x in compiled.sites)
                ):
                    raise
                torch.compiler.reset()
                try:
                    compare(torch.compile(function, backend=compiler, dynamic=program.dynamic), inputs, want)
                except Exception:
                    return "torch fails too"
                raise
    # The contract lets a Python integer recompile that makes a mask's arithmetic overflow.
    overflows = "limit" in program.source.partition("\n")[2] and any(abs(inputs[-1]) > 1 << 60 for inputs in calls)
    if len(compiled.graphs) > 1 and not overflows:
        assert len(compiled.graphs) <= _stock_graphs(function, program, compiler, calls), "an extra recompile"
    return str(compiled.sites[0].kernel) if compiled.sites else "not found"


class Mismatch(AssertionError):
    pass


def _stock_graphs(function, program, compiler, calls):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    stock = torch.compile(function, backend=counter, dynamic=program.dynamic)
    for inputs in calls:
        program.habit(stock, inputs, function)
    return counter.frame_count


def _widened(x):
    return x.detach().double().requires_grad_(x.requires_grad) if torch.is_tensor(x) and x.is_floating_point() else x


def _compare(got, want, reference, program):
    """We must be close to eager or, where eager rounds a lot, within twice its error against float64."""
    # float32 keeps three decimals of a score that lies beside -10000, in eager and here. So with float64 and 1e9.
    coarse = program.dtype == torch.float32 and ("-10000.0" in program.source or "-1e4" in program.source)
    tolerance = max(TOLERANCE[program.dtype], 3e-3 * coarse, 1e-6 * ("e8" in program.source or "e9" in program.source))
    tolerance = max(
        tolerance, 1e-4 * ("+ 300" in program.source), TOLERANCE[torch.float32] * (".float()" in program.source)
    )
    for position, (ours, eagers) in enumerate(zip(tree_leaves(got), tree_leaves(want), strict=True)):
        assert (ours.shape, ours.dtype) == (eagers.shape, eagers.dtype)
        if position >= len(tree_leaves(got[0])):
            # A NaN gradient may spread less far than in eager, where it also reaches the keys that we skip.
            ours = ours.where(eagers.isfinite(), eagers)
        if not torch.equal(ours.isnan(), eagers.isnan()):
            raise Mismatch(f"NaNs differ in result {position}")
        ours, eagers = (x.detach().double().nan_to_num(0, 0, 0) for x in (ours, eagers))
        allowed = tolerance * max(1, eagers.abs().max())
        if (difference := (ours - eagers).abs().max()) > allowed:
            exact = tree_leaves(reference())[position].detach().nan_to_num(0, 0, 0)
            rounding = (eagers - exact).abs().max()
            if not (rounding < 10 * allowed and (ours - exact).abs().max() <= 2 * rounding):
                raise Mismatch(f"result {position} is off by {difference:.2g}; eager by {rounding:.2g}")

"""Calls of flex_attention: its mods are lifted into the same terms as any other mask."""

import operator
from dataclasses import replace

import torch
from sympy.logic.boolalg import Boolean
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.find.operands import HeadLayout, scaled
from attnpass.find.ties import with_halved_gradient
from attnpass.graph.checks import require_plain, require_replaceable
from attnpass.graph.flex import FlexCall, body_of
from attnpass.graph.nodes import as_number, example, is_flex
from attnpass.masks import algebra
from attnpass.masks.block_mask import LISTED_BLOCKS
from attnpass.masks.formula import Formula
from attnpass.masks.lift import Lifter
from attnpass.masks.scores import Peeler, Scores
from attnpass.masks.terms import TRUE, Axes, BlockTable, Leaf, Load
from attnpass.site import Eager, Original, Output, Place, Problem, Site


def find(node: Node, lifter: Lifter) -> Site | None:
    if not is_flex(node):
        return None
    call = FlexCall.of(node)
    inputs, mods = call[:3], (call.score_mod, call.mask_mod)
    results = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    if 0 not in results or len(results) != len(node.users):
        raise Declined("The call's output is not used in the usual way.")
    require_plain([results[0], *inputs])
    require_replaceable(results[0], lifter.index)
    out = example(results[0])
    layout = HeadLayout(inputs, out, node, lifter)
    log2_sum_exp, log2_max = (results[i] if i in results and results[i].users else None for i in (1, 2))
    wanted = bool(log2_sum_exp or log2_max)
    site = Site(
        Problem(layout.axes, out.dtype, *layout.operands, as_number(call.scale), wants_statistics=wanted),
        Eager(builds_mask=False, kept=frozenset(x for x in (results[0], *inputs) if example(x).dtype == out.dtype)),
        Place(
            lifter,
            node,
            Output(results[0]),
            frozenset([node, *results.values(), *mods]),
            Original("flex"),
            producers=frozenset(inner for mod in mods for inner in body_of(mod).graph.nodes),
            log2_sum_exp=log2_sum_exp,
            log2_max=log2_max,
        ),
    )
    try:
        if call.options.get("BACKEND") == "FLASH" and wanted:
            raise Declined("The FLASH backend returns its statistics in other units.")
        return replace(site, problem=_with_mods(site, call))
    except Declined as reason:
        return site.with_problem(unexpressed=f"A mod could not be expressed: {reason}")


def _with_mods(site: Site, call: FlexCall) -> Problem:
    node, lifter, axes = site.place.anchor, site.place.lifter, site.axes
    indices = [Formula.filled((), torch.int64, axis.value) for axis in axes]

    def lifted(mod: Node, leading: list[Formula], captures: tuple[Node, ...]) -> Formula:
        given = [lifter.read(x, node) if isinstance(example(x), torch.Tensor) else x for x in captures]
        result = lifter.call_mod(body_of(mod), [*leading, *indices, *given])
        if result.shape:
            raise Declined("The mod does not return one value.")
        return result

    dtype = torch.promote_types(site.problem.dtype, torch.float32)
    product = Leaf("<score>", dtype, ())
    modified = lifted(call.score_mod, [Formula.of_leaf(product)], call.score_captures)
    modified = modified.to(torch.promote_types(modified.dtype, dtype))
    scores = Peeler(Load(product), Scores(dtype), lifter.number, site.differentiable).peel(modified.at(()))
    kept = lifted(call.mask_mod, [], call.mask_captures).to(torch.bool).at(())
    scores.check(axes.key)
    mask = scores.mask.hidden_by(algebra.all_of([kept, _listed(call, axes, site.place)]), -torch.inf, modified.dtype)
    problem = replace(scaled(site.problem, scores, site.place.output.node), mask=mask)
    return with_halved_gradient(problem, scores.halved_at, lifter)


def _listed(call: FlexCall, axes: Axes, place: Place) -> Boolean:
    """Whether the BlockMask lists the block of (query, key), as partial or as full."""
    if not call.has_block_mask:
        return TRUE
    rows_per_block, keys_per_block = (compat.size_expr(example(size)) for size in call.block_size)
    lists = [place.lifter.leaf(tensor, place.anchor) for tensor in call.block_lists]
    # A spare column takes the entries that are not in use.
    columns = algebra.floor_div(axes.key.size, keys_per_block) + 2
    name = "blocks_" + "_".join(map(str, lists))
    table = place.lifter.derived(
        BlockTable(name, torch.bool, (*lists[0].shape, columns)),
        lists,
        lambda builder, *nodes: builder.call(LISTED_BLOCKS, list(nodes), columns),
    )
    row, column = algebra.floor_div(axes.query.value, rows_per_block), algebra.floor_div(axes.key.value, keys_per_block)
    return table.at((axes.batch.value, axes.head.value, row, column))

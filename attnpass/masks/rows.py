"""Tests of a whole row of scores, which no term of one element can state."""

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch.fx import Node

from attnpass.graph.builder import Builder
from attnpass.masks import forms
from attnpass.masks.emit import Emitter
from attnpass.masks.lift import Lifter
from attnpass.masks.terms import TRUE, Axes, axes_in, leaves_in


def for_some_key(test: Boolean, axes: Axes, lifter: Lifter) -> Boolean:
    """A test of batch, head and query. Unless it is proven, it is computed on each call, once for all layers."""
    if axes.key not in axes_in(test):
        return test
    if forms.sure_keys(test, axes):
        return TRUE

    def make(builder: Builder, *_: Node) -> Node:
        return builder.call(torch.any, Emitter(lifter, builder).tensor(test, axes), -1)

    shape = tuple(axis.size if axis in axes_in(test) else sympy.S.One for axis in axes[:3])
    leaf = lifter.leaf_for((test, axes), torch.bool, shape)
    return lifter.derived(leaf, leaves_in(test), make).at([axis.value for axis in axes[:3]])

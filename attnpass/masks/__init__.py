"""Masks as sympy expressions over batch, head, query and key: lifting, algebra and the way back to a graph."""

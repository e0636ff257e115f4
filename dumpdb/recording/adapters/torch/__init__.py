"""The adapter for PyTorch.

A PyTorch loop has no step function. So a segment holds each outermost call of a module, an optimizer or a compiled
function as one entry, and only the few ops between those one by one.
"""

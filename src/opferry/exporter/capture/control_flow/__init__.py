"""Python's control flow on values and sizes, captured as it is written.

``oracle`` notices where the model needs a value that tracing does not have. ``rewriting`` turns
the functions on that stack into calls of ``statements`` and ``expressions``, and capture starts
again. Both sides of a branch, and one pass of a loop's body, are then traced into one flat graph,
with ``markers`` between them. After decomposition, ``structure`` cuts it into subgraphs.
"""

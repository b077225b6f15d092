"""Python's control flow on values and sizes, captured as it is written.

``syntax`` converts each function of the model, as it is called, into one that calls the
``operators``. These have ``tracing`` record both sides of a branch, and one pass of a loop's body,
into one flat graph with markers between them. After decomposition that is cut into subgraphs.
"""

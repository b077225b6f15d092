"""Find what a model remembers between calls, and export that as inputs and outputs."""

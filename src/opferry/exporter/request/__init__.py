"""The arguments of an export: its options, its example inputs and its declared sizes."""

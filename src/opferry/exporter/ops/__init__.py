"""Rules for PyTorch's operators, by family. Every module here registers itself."""

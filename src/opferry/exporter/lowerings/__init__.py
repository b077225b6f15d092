"""One file for each operator family. Every module here is imported, and registers itself."""

"""Rules for other packages, one file for each. Every module here registers itself."""

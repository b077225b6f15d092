"""Hold an exported model against eager PyTorch, and find where the two part."""

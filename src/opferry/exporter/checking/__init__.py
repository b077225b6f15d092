"""The last stage: hold an exported model against eager PyTorch, and find where the two part."""

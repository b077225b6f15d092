"""``torch.nn.functional``."""

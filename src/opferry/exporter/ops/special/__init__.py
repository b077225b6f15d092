"""``torch.special``."""

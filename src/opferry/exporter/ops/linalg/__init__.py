"""``torch.linalg``, products and distances."""

"""Take snapshots of Python objects, restore them, and call a model without changing it."""

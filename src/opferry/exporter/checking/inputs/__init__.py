"""The inputs that the check makes up: other sizes and other values."""

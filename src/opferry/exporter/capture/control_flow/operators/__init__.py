"""What ``if``, ``for``, calls and containers do on traced values."""

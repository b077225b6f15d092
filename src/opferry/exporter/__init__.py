"""From PyTorch to ONNX. ``pipeline`` runs the stages: capture, convert, passes, checking."""

"""ONNX graphs, with onnx_ir alone: load them, build nodes, edit them."""

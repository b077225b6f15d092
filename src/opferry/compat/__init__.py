"""Every private name of torch and onnxscript that opferry uses, and their error texts."""

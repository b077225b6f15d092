"""The native library, the session and graph rewrites. Needs onnxruntime."""

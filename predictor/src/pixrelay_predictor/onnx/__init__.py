"""ONNX files. ONNX Runtime is their reference, as torch is for a module."""

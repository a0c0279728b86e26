"""Examines ONNX files. ONNX Runtime is the reference that OpenVINO's answers must match."""

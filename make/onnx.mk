.PHONY: onnx-nodes

# Loads ONNX's own node tests, and compares each with its expected output. ARGS chooses by name.
onnx-nodes: install
	$(BIN)/python -m tests.onnx_nodes $(ARGS)

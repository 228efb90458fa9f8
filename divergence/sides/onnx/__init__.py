"""ONNX models on ONNX Runtime. Their nodes are the layers, and they have no backward pass."""

"""A certified network as one ONNX file."""

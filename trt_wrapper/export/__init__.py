"""From a module and a call to ONNX."""

"""From a Keras network to an ONNX file: `convert` gives a `Graph`, which `quantize` can round to 8 bits."""

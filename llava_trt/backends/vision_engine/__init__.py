"""A vision engine that the user built: an ONNX file, a TensorRT plan, or a folder from NVIDIA's multimodal example."""

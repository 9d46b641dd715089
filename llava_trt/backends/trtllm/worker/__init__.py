"""The program that runs in TensorRT-LLM's Python.

It keeps to Python 3.10 and NumPy 1, and imports only itself, the standard library, and what TensorRT-LLM brings:
NumPy, torch, transformers, tensorrt and CUDA's bindings.
"""

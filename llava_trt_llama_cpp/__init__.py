"""llama.cpp, through its C API, as a plug-in for `llava-trt diagnose`. It uses only llava-trt's public names."""

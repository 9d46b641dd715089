# docker build -t llava-trt .                    TensorRT and TensorRT-LLM, for NVIDIA GPUs
# docker build -t llava-trt:cpu --target cpu .   ONNX Runtime only

# For --weights, --language-engine, float32 or structured output, choose release:1.2.1, the last with engines.
ARG TRTLLM_IMAGE=nvcr.io/nvidia/tensorrt-llm/release:1.3.0


FROM python:3.12-slim AS cpu

# PyPI's torch brings gigabytes of CUDA libraries. pyproject.toml has the version ranges.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# hadolint ignore=DL3013
RUN python -m venv /opt/llava-trt \
    && /opt/llava-trt/bin/pip install --no-cache-dir --index-url "$TORCH_INDEX" torch

COPY pyproject.toml README.md /usr/src/llava-trt/
COPY llava_trt /usr/src/llava-trt/llava_trt
COPY llava_trt_llama_cpp /usr/src/llava-trt/llava_trt_llama_cpp
RUN /opt/llava-trt/bin/pip install --no-cache-dir /usr/src/llava-trt \
    && ln -s /opt/llava-trt/bin/llava-trt /usr/local/bin/llava-trt \
    && useradd --create-home --uid 10001 llava \
    && install -d -o llava -g llava /data

ENV HF_HOME=/data/huggingface \
    HF_HUB_DISABLE_TELEMETRY=1 \
    LLAVA_TRT_CACHE=/data/cache
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["llava-trt"]
CMD ["doctor"]


FROM ${TRTLLM_IMAGE} AS gpu

# The image puts TensorRT on the library path in a file that only bash reads, and Podman does not inherit its SHELL.
SHELL ["/bin/bash", "-c"]

# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*

# The image's library path leads to its own torch and TensorRT, which must not be loaded in place of ours.
# So the worker's Python keeps that path, and our process gets only the driver's.
RUN printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$LD_LIBRARY_PATH" "$(command -v python3)" \
        > /usr/local/bin/trtllm-python \
    && chmod 755 /usr/local/bin/trtllm-python \
    && python3 -m venv /opt/llava-trt
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64

COPY pyproject.toml README.md /usr/src/llava-trt/
COPY llava_trt /usr/src/llava-trt/llava_trt
COPY llava_trt_llama_cpp /usr/src/llava-trt/llava_trt_llama_cpp
# The image's pip constraints describe its own Python, not ours.
RUN env -u PIP_CONSTRAINT /opt/llava-trt/bin/pip install --no-cache-dir "/usr/src/llava-trt[tensorrt-llm]" \
    && ln -s /opt/llava-trt/bin/llava-trt /usr/local/bin/llava-trt \
    && useradd --create-home --uid 10001 llava \
    && install -d -o llava -g llava /data

ENV HF_HOME=/data/huggingface \
    HF_HUB_DISABLE_TELEMETRY=1 \
    LLAVA_TRT_CACHE=/data/cache \
    LLAVA_TRT_TRTLLM_PYTHON=/usr/local/bin/trtllm-python
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
# NVIDIA's entry point prints a banner on standard output, where --json must stand alone.
ENTRYPOINT ["llava-trt"]
CMD ["doctor"]

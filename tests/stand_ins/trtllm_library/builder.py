"""The converter and trtllm-build. An "engine" is the decoder's weights in one safetensors file."""

import argparse
import enum
import json
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from tests.stand_ins.trtllm_library import note

QuantAlgo = enum.StrEnum("QuantAlgo", {name: name for name in ("W8A16", "W4A16", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")})


@dataclass
class QuantConfig:
    quant_algo: QuantAlgo | None = None
    clamp_val: list | None = None


@dataclass
class Mapping:
    world_size: int = 1
    rank: int = 0
    tp_size: int = 1


@dataclass
class AutoModelForCausalLM:
    config: dict
    weights: dict
    rank: int

    @staticmethod
    def from_hugging_face(hf_model_or_dir, dtype="auto", mapping=None, quant_config=None):
        import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
        from safetensors.numpy import load_file

        mapping, quant_config = mapping or Mapping(), quant_config or QuantConfig()
        if "llava" in hf_model_or_dir or "vila" in hf_model_or_dir:
            raise KeyError("language_model.model.embed_tokens.weight")
        if quant_config.quant_algo == QuantAlgo.FP8:
            raise ValueError("Per-tensor FP8 needs calibration.")
        if mapping.world_size != mapping.tp_size:
            raise ValueError("world_size must equal tp_size * pp_size * cp_size.")
        source = json.loads(Path(hf_model_or_dir, "config.json").read_text())
        weights = {}
        for shard in Path(hf_model_or_dir).glob("*.safetensors"):
            weights |= load_file(shard)
        config = {
            "architecture": source["architectures"][0],
            "dtype": dtype,
            "vocab_size": source["vocab_size"],
            "hidden_size": source["hidden_size"],
            "mapping": {"world_size": mapping.world_size, "tp_size": mapping.tp_size},
            "quantization": asdict(quant_config),
            "stand_in_source": source,
        }
        return AutoModelForCausalLM(config, weights, mapping.rank)

    def save_checkpoint(self, output_dir, save_config=True):
        from safetensors.numpy import save_file

        save_file(self.weights, Path(output_dir, f"rank{self.rank}.safetensors"))
        if save_config:
            Path(output_dir, "config.json").write_text(json.dumps(self.config))


def main():
    from tensorrt_llm.version import __version__

    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--checkpoint_dir", type=Path)
    parser.add_argument("--output_dir", type=Path)
    for name, default in {"batch_size": 2048, "input_len": 1024, "seq_len": 2048, "num_tokens": 8192}.items():
        parser.add_argument(f"--max_{name}", type=int, default=default)
    parser.add_argument("--max_prompt_embedding_table_size", "--max_multimodal_len", type=int, default=0)
    parser.add_argument("--gather_context_logits", action="store_true")
    parser.add_argument("--logits_dtype", choices=["float16", "float32"])
    parser.add_argument("--gemm_plugin", choices=["auto", "float16", "bfloat16", "float32", "fp8", "disable"])
    for name in ("context_fmha", "use_paged_context_fmha", "remove_input_padding"):
        parser.add_argument(f"--{name}", choices=["enable", "disable"], default="enable")
    flags = vars(parser.parse_args())
    source, target = flags.pop("checkpoint_dir"), flags.pop("output_dir")
    model = json.loads((source / "config.json").read_text())
    plugins = {name: flags.pop(name) == "enable" for name in list(flags) if flags[name] in ("enable", "disable")}
    if model["dtype"] == "float32" and plugins["context_fmha"]:
        raise RuntimeError("Context FMHA does not support float32.")
    target.mkdir(exist_ok=True)
    for rank in range(model["mapping"]["world_size"]):
        shutil.copy(source / f"rank{rank}.safetensors", target / f"rank{rank}.engine")
    config = {"version": __version__, "pretrained_config": model, "build_config": {**flags, "plugin_config": plugins}}
    (target / "config.json").write_text(json.dumps(config))
    Path("model.cache").touch()  # The timing cache lands in the working folder.
    note("build", gpus=os.environ.get("CUDA_VISIBLE_DEVICES"), **config)

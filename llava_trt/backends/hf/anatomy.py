"""The parts of any transformers model, found by its own accessors and by their shape."""

from collections.abc import Iterable
from typing import Any

import torch

PROJECTOR_NAMES = ("multi_modal_projector", "connector", "projector", "mm_projector", "aligner")


class Anatomy:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.decoder = model.get_decoder()
        self.table = model.get_input_embeddings()
        self.layers = _longest_stack(self.decoder.modules())
        language = [part for part in (self.decoder, self.table, model.get_output_embeddings()) if part is not None]
        modules = {module for part in language for module in part.modules()}
        tower = model.get_encoder() if model.config.is_encoder_decoder else model.get_encoder("image")
        self.tower_blocks = _longest_stack(module for module in tower.modules() if module not in modules)
        self.language_weights = _unique(weight for part in language for weight in weights_of(part))
        known = set(map(id, self.language_weights))
        self.vision_weights = [weight for weight in weights_of(model) if id(weight) not in known]

    def named_weights(self) -> dict[str, torch.Tensor]:
        """Each name starts with `decoder.`, `encoder.`, `tower.` or `projector.`. Qwen's projector is in its tower."""
        language, tower = (
            set(map(id, self.language_weights)),
            set(map(id, self.model.get_encoder("image").parameters())),
        )

        def part(name: str, weight: torch.Tensor) -> str:
            if self.model.config.is_encoder_decoder:
                return "decoder" if id(weight) in language else "encoder"
            joins = id(weight) not in tower or any(word in name for word in ("merger", *PROJECTOR_NAMES))
            return "decoder" if id(weight) in language else "projector" if joins else "tower"

        return {f"{part(name, weight)}.{name}": weight for name, weight in self.model.named_parameters()}

    @property
    def dtype(self) -> torch.dtype:
        return self.table.weight.dtype

    @property
    def vision_dtype(self) -> torch.dtype:
        return self.vision_weights[0].dtype if self.vision_weights else torch.float32


def weights_of(module: Any) -> list[torch.Tensor]:
    """What a checkpoint stores. That leaves out the rotary frequencies, which transformers keeps in float32."""
    stored = module.state_dict(keep_vars=True).values()
    return _unique(weight for weight in stored if torch.is_tensor(weight) and weight.is_floating_point())


def dtype_name(dtype: torch.dtype) -> str:
    """As a setting names it. Stages hand float64 over as float32."""
    return str(dtype).removeprefix("torch.").replace("float64", "float32")


def _unique(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return list({id(weight): weight for weight in weights}.values())


def _longest_stack(modules: Iterable[Any]) -> list[Any]:
    """A list within a layer, such as its experts, does not count."""
    stacks = [module for module in modules if isinstance(module, torch.nn.ModuleList)]
    inner = {module for stack in stacks for layer in stack for module in layer.modules()}
    return list(max((stack for stack in stacks if stack not in inner), key=len, default=()))

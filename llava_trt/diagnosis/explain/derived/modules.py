"""Each role of module: left out, run twice, scaled, or of another kind."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers.activations import ACT2FN

from llava_trt.diagnosis.explain.changes import Entry
from llava_trt.diagnosis.explain.derived.roles import Role, is_norm
from llava_trt.diagnosis.explain.derived.settings import ACTIVATIONS
from llava_trt.diagnosis.explain.plain import Run


def change_modules(run: Run, modules: tuple[str, ...], how: str) -> None:
    def hook(module: Any, inputs: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> Any:
        given = inputs[0] if inputs else keywords["hidden_states"]
        own = output[0] if isinstance(output, tuple) else output
        if how == "leaves out":
            new = given.contiguous()
        elif how == "adds nothing from":
            new = own * 0
        elif how == "runs twice":
            return module.forward(own, *inputs[1:], **keywords)
        else:
            centred = given - given.mean(-1, keepdim=True) * (how == "uses a LayerNorm for")
            epsilon = getattr(module, "variance_epsilon", None) or module.eps
            new = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + epsilon) * module.weight
            new = new if getattr(module, "bias", None) is None else new + module.bias
        return (new, *output[1:]) if isinstance(output, tuple) else new

    for module in map(run.model.get_submodule, modules):
        run.enter_context(module.register_forward_hook(hook, with_kwargs=True, prepend=True))


def scale_output(run: Run, modules: tuple[str, ...], scale: float) -> None:
    def hook(_module: Any, _inputs: Any, output: Any) -> Any:
        return (output[0] * scale, *output[1:]) if isinstance(output, tuple) else output * scale

    for module in map(run.model.get_submodule, modules):
        run.enter_context(module.register_forward_hook(hook, prepend=True))


def change_activation(run: Run, modules: tuple[str, ...], activation: str) -> None:
    for module in map(run.model.get_submodule, modules):
        run.set(module, "forward", ACT2FN[activation].forward)


def set_attribute(run: Run, modules: tuple[str, ...], attribute: str, value: Any) -> None:
    for module in map(run.model.get_submodule, modules):
        run.set(module, attribute, value)


def change_frequencies(run: Run, modules: tuple[str, ...], value: float) -> None:
    for module in map(run.model.get_submodule, modules):
        own = module.inv_freq
        run.set(module, "inv_freq", (value ** -(torch.arange(len(own)) / len(own))).to(own) if value else own * 0)


def spoil_frequencies(run: Run, modules: tuple[str, ...], how: str) -> None:
    for module in map(run.model.get_submodule, modules):
        own, half = module.inv_freq, len(module.inv_freq) // 2
        ways = {
            "turns the other way": -own,
            "turns only the first half of the pairs": torch.cat([own[:half], 0 * own[half:]]),
            "rounds the frequencies to bfloat16": own.bfloat16().to(own),
            "rounds the frequencies to float16": own.half().to(own),
        }
        run.set(module, "inv_freq", ways[how])


def change_rotary_axes(run: Run, modules: tuple[str, ...], how: str) -> None:
    def hook(_module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        places, first = inputs[1], torch.tensor([1, 0], device=inputs[1].device)
        ways = {
            "swaps height and width": places.flip(-1),
            "has no width": places * first,
            "has no height": places * (1 - first),
        }
        return inputs[0], ways.get(how, places // 2)

    def interleaved(angles: torch.Tensor) -> torch.Tensor:
        axes = torch.arange(angles.shape[-1])
        axes = torch.where(axes < 3 * torch.tensor(module.mrope_section)[axes % 3], axes % 3, 0)
        chosen = angles.gather(0, axes.to(angles.device).expand(1, *angles.shape[1:]))[0]
        return torch.cat([chosen, chosen], -1)

    def in_sections(angles: torch.Tensor) -> torch.Tensor:
        chosen = torch.cat([part[at] for at, part in enumerate(angles.split(module.mrope_section, -1))], -1)
        return torch.cat([chosen, chosen], -1)

    module: Any = run.model.get_submodule(modules[0])
    if "axes" in how:
        run.set(module, "recomposition_frequencies", interleaved if "interleaves" in how else in_sections)
    else:
        run.enter_context(module.register_forward_pre_hook(hook))


def entries(run: Run, roles: list[Role]) -> Iterator[Entry]:
    for role in roles:
        module, at = role.first, role.label
        fix, is_layer = f"Compute {at} as the model's code in transformers does.", _is_layer(run, role)
        is_branch = _is_layer(run, role, 1) and not is_norm(module) and any(module.children())
        hows = ["leaves out", "runs twice"] * (is_norm(module) or (is_layer and role.single))
        hows += ["adds nothing from"] * is_branch
        if is_norm(module):
            hows.append("uses an RMSNorm for" if isinstance(module, torch.nn.LayerNorm) else "uses a LayerNorm for")
        name = "vision-norm" if is_norm(module) and role.stage == "vision" else "module"
        yield role.entry(
            name, change_modules, lambda how, at=at, **_: f"{how} {at}", fix, [{"how": how} for how in hows]
        )
        if is_branch or module in (run.model.get_input_embeddings(), run.projector):
            width = run.decoder.config.hidden_size
            scales = [{"scale": scale} for scale in (1.25, *(() if is_branch else (width**0.5, width**-0.5)))]
            says = f"multiplies the output of {at} by {{scale:.4g}}"
            yield role.entry("module", scale_output, says.format, fix, scales, fit=("scale",))
        if type(module).__module__.endswith(("activation", "activations")) and not role.single:
            name = "module" if role.stage == "language" else f"{role.stage}-activation"
            others = [{"activation": activation} for activation in ACTIVATIONS]
            yield role.entry(name, change_activation, f"uses {{activation}} for {at}".format, fix, others)
        if not role.single:
            yield from _attributes(role, fix)


def _attributes(role: Role, fix: str) -> Iterator[Entry]:
    """What a model's code fixes, with no key in its config."""
    for attribute, own in vars(role.first).items():
        if attribute == "is_causal" and role.stage != "language":
            name, values = "attention-mask", [not own]
        elif isinstance(own, float) and own and "dropout" not in attribute:
            name = "norm-epsilon" if "eps" in attribute else "attention-scale" if "scal" in attribute else "module"
            values = [1e-6, 1e-5, 1e-3] if "eps" in attribute else [1.0, own**2, own * 1.25]  # type: ignore[list-item]
        else:
            continue
        form = ":.4g" * isinstance(own, float)
        says = f"acts as if {attribute} of {role.label} were {{value{form}}}, where transformers has {own:{form[1:]}}"
        ways = [{"attribute": attribute, "value": value} for value in values if value != own]
        yield role.entry(name, set_attribute, says.format, fix, ways, fit=("value",) * isinstance(own, float))
    if isinstance(getattr(role.first, "inv_freq", None), torch.Tensor):

        def says_base(value: float, **_: Any) -> str:
            return f"uses a RoPE base of {value:g} in {role.label}" if value else f"leaves out {role.label}"

        hows = ["swaps height and width", "has no width", "has no height", "counts merged patches"]
        if role.stage == "language":
            hows = ["interleaves the axes", "keeps the axes in sections"] * hasattr(role.first, "mrope_section")
        axes = role.entry(
            "rope", change_rotary_axes, f"{{how}} in {role.label}".format, fix, [{"how": how} for how in hows]
        )
        yield replace(axes, level="flat")
        hows = ["turns the other way", "turns only the first half of the pairs"]
        hows += [f"rounds the frequencies to {dtype}" for dtype in ("bfloat16", "float16")]
        yield role.entry("rope", spoil_frequencies, f"{{how}} in {role.label}".format, fix, [{"how": x} for x in hows])
        bases = [0.0] if role.stage == "language" else [1e6, 1e5, 1e4, 100.0, 0.0]
        yield role.entry(
            "rope", change_frequencies, says_base, fix, [{"value": base} for base in bases], fit=("value",)
        )


def _is_layer(run: Run, role: Role, up: int = 0) -> bool:
    """Whether the module, or the one `up` levels above it, stands in a list of layers."""
    path = role.names[0].split(".")[: -1 - up]
    return bool(path) and isinstance(run.model.get_submodule(".".join(path)), torch.nn.ModuleList)

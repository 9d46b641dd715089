"""Each role of weight: missing, tied, transposed, swapped with a sibling, or laid out otherwise."""

from collections.abc import Iterator
from itertools import permutations
from typing import Any

import torch

from llava_trt.diagnosis.explain.changes import Entry
from llava_trt.diagnosis.explain.derived.roles import Role, is_norm
from llava_trt.diagnosis.explain.plain import Run


def change_weights(run: Run, modules: tuple[str, ...], how: str, axes: tuple[int, ...] = ()) -> None:
    def changed(values: torch.Tensor) -> torch.Tensor:
        shape, rows = values.shape, len(values)
        ways = {
            "with no bias": lambda: values * 0,
            "as zeros": lambda: values * 0,
            "as ones": lambda: torch.ones_like(values),
            "with 1 added": lambda: values + 1,
            "with 1 taken off": lambda: values - 1,
            "transposed": lambda: values.T.reshape(shape),
            "with its numbers read in transposed order": lambda: values.reshape(shape[::-1]).T,
            "from the embedding table": lambda: run.model.get_input_embeddings().weight.data,
            "with its halves swapped": lambda: values.roll(rows // 2, 0),
            "with its axes in another order": lambda: values.permute(axes).reshape(shape),
            "read with its axes in another order": lambda: values.reshape([shape[at] for at in axes]).permute(
                [axes.index(at) for at in range(len(axes))]
            ),
            "with its channels reversed": lambda: values.flip(1),
            "with its first frame only": lambda: torch.cat([values[:, :, :1], 0 * values[:, :, 1:]], 2),
            "with its last frame only": lambda: torch.cat([0 * values[:, :, :-1], values[:, :, -1:]], 2),
            "with its first frame twice": lambda: values[:, :, :1].expand(shape),
        }
        return (ways[how]() if how in ways else run.rearranged(values, how.removeprefix("with its rows "))).contiguous()

    for module in map(run.model.get_submodule, modules):
        for name, weight in list(module.named_parameters()):
            if name.endswith("bias") == (how == "with no bias") or how == "with its halves swapped":
                run.set_weight(module, name, changed(weight.data))


def swap_weights(run: Run, modules: tuple[str, ...], sibling: str) -> None:
    for name in modules:
        pair = run.model.get_submodule(name), run.model.get_submodule(f"{name.rpartition('.')[0]}.{sibling}")
        first, second = ({key: weight.data for key, weight in module.named_parameters()} for module in pair)
        for key in first.keys() & second.keys():
            run.set_weight(pair[0], key, second[key])
            run.set_weight(pair[1], key, first[key])


def change_heads(run: Run, modules: tuple[str, ...], how: str, which: str = "", inverse: bool = False) -> None:
    def permute(module: torch.nn.Module, order: torch.Tensor, axis: int = 0) -> None:
        for name, weight in list(module.named_parameters()):
            if weight.ndim > axis:
                run.set_weight(module, name, weight.data.index_select(axis, order.to(weight.device)))

    def places(rows: int, *shape: int) -> torch.Tensor:
        """With the last two axes but one swapped, once the rows are given this shape."""
        order = torch.arange(rows).reshape(shape).transpose(-3, -2).flatten()
        return order.argsort() if inverse else order

    for attention in map(run.model.get_submodule, modules):
        size, fused = attention.head_dim, dict(attention.named_children()).get("qkv", attention)
        if how == "groups":
            rows, groups = attention.q_proj.out_features, attention.k_proj.out_features // size
            permute(attention.q_proj, order := places(rows, -1, groups, size))
            permute(attention.o_proj, order, 1)
        elif how == "fused":
            permute(fused, places(fused.out_features, -1, 3, size))
        elif fused is not attention:
            rows = fused.out_features // 3
            permute(fused, torch.cat([places(2 * rows, -1, size // 2, 2, 1), torch.arange(2 * rows, 3 * rows)]))
        else:
            for letter in which:
                projection = getattr(attention, f"{letter}_proj")
                permute(projection, places(projection.out_features, -1, size // 2, 2, 1))
                if (norm := getattr(attention, f"{letter}_norm", None)) is not None and norm.weight.numel() == size:
                    permute(norm, places(size, -1, size // 2, 2, 1))


def entries(run: Run, roles: list[Role]) -> Iterator[Entry]:
    for role in roles:
        fix = f"Load {role.label} as the checkpoint has it, and check that step of the conversion."
        ways = [way if isinstance(way, dict) else {"how": way} for way in _ways(run, role)]
        yield role.entry("weights", change_weights, lambda how, at=role.label, **_: f"loads {at} {how}", fix, ways)
        swaps = [{"sibling": name} for name in _siblings(run, role)]
        yield role.entry(
            "weights", swap_weights, lambda sibling, at=role.label, **_: f"swaps {at} with {sibling}", fix, swaps
        )
        if hasattr(role.first, "head_dim") and not role.single:
            fix = f"Lay out the heads of {role.label} as transformers does, in the converter or in the kernel."
            yield role.entry("head-layout", change_heads, _in_words, fix, _layouts(role))


def _ways(run: Run, role: Role) -> Iterator[str | dict[str, Any]]:
    module, weight = role.first, getattr(role.first, "weight", None)
    # If one child holds every bias, its own role says the same more exactly.
    holders = {name.partition(".")[0] for name, _ in module.named_parameters() if name.endswith("bias")}
    if ("bias" in holders or len(holders) > 1) and not isinstance(module, torch.nn.ModuleList):
        yield "with no bias"
    if not isinstance(weight, torch.Tensor):
        return
    if is_norm(module):
        yield from ("as ones", "with 1 added", "with 1 taken off")
    elif isinstance(module, torch.nn.Embedding) and role.stage != "language":
        yield from (
            "as zeros",
            *(f"with its rows {how}" for how in ("one place on", "one place back", "in column order")),
        )
    elif module is run.model.get_output_embeddings():
        yield "from the embedding table"
    elif isinstance(module, torch.nn.Linear):
        yield "transposed"
        yield from ["with its numbers read in transposed order"] * (module.in_features != module.out_features)
        yield from ["with its halves swapped"] * ("gate_up" in role.label)
    elif weight.ndim > 3:
        yield "with its channels reversed"
        yield from ("with its first frame only", "with its last frame only", "with its first frame twice") * (
            weight.ndim > 4
        )
        for axes in list(permutations(range(1, weight.ndim)))[1:]:
            if axes.index(weight.ndim - 1) > axes.index(weight.ndim - 2) or sorted(axes[:-2]) == list(axes[:-2]):
                yield from (
                    {"how": f"{verb}with its axes in another order", "axes": (0, *axes)} for verb in ("", "read ")
                )


def _siblings(run: Run, role: Role) -> list[str]:
    parent, _, own = role.names[0].rpartition(".")
    if not isinstance(weight := getattr(role.first, "weight", None), torch.Tensor) or role.label.startswith("every"):
        return []
    children = run.model.get_submodule(parent).named_children()
    return [
        name
        for name, child in children
        if name > own and getattr(getattr(child, "weight", None), "shape", ()) == weight.shape
    ]


def _layouts(role: Role) -> list[dict[str, Any]]:
    fused, grouped = hasattr(role.first, "qkv"), getattr(role.first, "num_key_value_groups", 1) > 1
    ways: list[dict[str, Any]] = [
        {"how": "rotary", "which": which} for which in (["qk"] if fused else ["qk", "q", "k"])
    ]
    ways += [{"how": "fused"}] * fused + [{"how": "groups"}] * grouped
    return [way | {"inverse": inverse} for way in ways for inverse in (False, True)]


def _in_words(how: str, which: str = "", **_: object) -> str:
    rotated = {"qk": "queries and keys", "q": "queries", "k": "keys"}.get(which)
    return {
        "rotary": f"pairs other dimensions of its {rotated} for RoPE than transformers does: neighbours against halves",
        "groups": "gives its query heads the key and value heads in another order",
        "fused": "splits the fused queries, keys and values in another order: head by head against in thirds",
    }[how]

"""Vision engines as users make them, with torch and transformers alone: any LLaVA or Idefics3 checkpoint's tower."""

import json
import shutil
import warnings


def export_vision(
    checkpoint,
    path,
    projector=True,
    dtype="float32",
    batch=None,
    names=("input", "output"),
    layers_off=0,
    keep_class_token=False,
    bad_layer=None,
):
    """Write an ONNX file with `torch.onnx.export`. `batch` fixes the batch size, which is otherwise open.

    The faults: features from `layers_off` blocks later (or, if negative, earlier) than the model takes them; the class
    token kept; and the MLP output of block `bad_layer`, counted from 0, scaled by 1.5.
    """
    import torch
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(
        checkpoint, dtype=getattr(torch, dtype), attn_implementation="eager"
    )
    config, idefics = model.config, hasattr(model.model, "connector")
    tower = model.model.vision_model if idefics else model.model.vision_tower
    head = model.model.connector if idefics else model.model.multi_modal_projector
    blocks = tower.encoder.layers
    depth = (len(blocks) if idefics else config.vision_feature_layer % (len(blocks) + 1)) + layers_off
    drops_first = not idefics and config.vision_feature_select_strategy == "default"
    assert 0 <= depth <= len(blocks), f"the tower has no layer {depth}"
    assert drops_first or not keep_class_token, "this model drops no class token"
    if bad_layer is not None:
        assert bad_layer < depth, f"block {bad_layer} does not run"
        blocks[bad_layer].mlp.fc2.weight.data *= 1.5

    class Vision(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tower, self.head = tower, head

        def forward(self, pixels):
            if idefics:  # Its own embeddings index by a padding mask, which does not trace. A whole tile needs none.
                patches = tower.embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2)
                x = patches + tower.embeddings.position_embedding.weight
            else:
                x = tower.embeddings(pixels)
                x = tower.pre_layrnorm(x) if hasattr(tower, "pre_layrnorm") else x
            for block in blocks[:depth]:
                x = block(x, None)
            x = tower.post_layernorm(x) if idefics else x
            x = x[:, 1:] if drops_first and not keep_class_token else x
            return head(x) if projector else x

    size = config.vision_config.image_size
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        # The tracing exporter, as in NVIDIA's example. It takes a fraction of the newer one's time.
        torch.onnx.export(
            Vision().eval(),
            (torch.ones(batch or 1, 3, size, size, dtype=model.dtype),),
            str(path),
            dynamo=False,
            opset_version=17,
            input_names=[names[0]],
            output_names=[names[1]],
            dynamic_axes=None if batch else {names[0]: {0: "batch"}},
        )
    return path


def build_plan(trt, onnx_file, path, batches=(1, 4)):
    """A plan for the smallest to the largest of `batches`. `trt` is TensorRT's module, or its stand-in."""
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(onnx_file))
    config, profile, pixels = (
        builder.create_builder_config(),
        builder.create_optimization_profile(),
        network.get_input(0),
    )
    config.clear_flag(trt.BuilderFlag.TF32)
    smallest, largest = ((count, *tuple(pixels.shape)[1:]) for count in batches)
    profile.set_shape(pixels.name, smallest, largest, largest)
    config.add_optimization_profile(profile)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(builder.build_serialized_network(network, config))
    return path


def as_nvidias(plan_file, folder, name):
    """Put a plan where NVIDIA's example does, under the `name` of one of its layouts."""
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(plan_file, path)
    if path.name == "model.engine":
        path.with_name("config.json").write_text(json.dumps({"builder_config": {"precision": "float16"}}))
    return folder

"""The models that `check_models.py` checks: where each file comes from, and inputs of two sizes for it."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from torch.nn.utils import parametrize

Feeds = dict[str, np.ndarray]
LIGHT_MODEL_DIRECTORY = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
NOT_EXPORTABLE = {("t5-small", "dynamo"), ("whisper-tiny", "torchscript")}


@dataclass(frozen=True)
class Case:
    write: Callable[[Path], Path]
    """Returns the ONNX file, which it writes to the given path unless it exists elsewhere."""
    feeds: list[Feeds]
    original: Callable[[], nn.Module] | None = None
    tolerance: float = 1e-4


class FirstOutput(nn.Module):
    """A Hugging Face model as a function from positional tensors to its first output."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


def perturb_weights(model: nn.Module) -> nn.Module:
    """Add noise to the weights, since initial zeros and ones hide errors and exporters deduplicate them."""
    generator = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.02 * torch.randn(tensor.shape, generator=generator))
    return model.eval()


def create_export_case(
    build: Callable[[], nn.Module], feeds: list[Feeds], dynamo: bool, fold_constants: bool = True
) -> Case:
    """Return a case that exports at the first size, with a dynamic axis wherever the two sizes differ."""
    first, second = feeds
    dynamic_axes = {
        name: [axis for axis, size in enumerate(x.shape) if size != second[name].shape[axis]]
        for name, x in first.items()
    }

    def write(path: Path) -> Path:
        model, arguments = build(), tuple(map(torch.tensor, first.values()))
        options: dict[str, Any]
        if dynamo:
            shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic_axes.values())
            options = {
                "dynamic_shapes": (shapes,) if isinstance(model, FirstOutput) else shapes,
                "optimize": fold_constants,
            }
        else:
            names = {name: {axis: f"{name}_{axis}" for axis in axes} for name, axes in dynamic_axes.items()}
            options = {"dynamic_axes": names, "do_constant_folding": fold_constants, "opset_version": 17}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(model, arguments, path, input_names=list(first), dynamo=dynamo, verbose=False, **options)
        return path

    return Case(write, feeds, build)


def draw_normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def draw_integers(high: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(1, high, shape)


def draw_text_feeds(batch_size: int, length: int, vocabulary_size: int = 30000) -> Feeds:
    """Return token ids and an attention mask. The first sequence is padded."""
    mask = np.ones((batch_size, length), np.int64)
    mask[0, length // 2 + 1 :] = 0
    return {"input_ids": draw_integers(vocabulary_size, batch_size, length), "attention_mask": mask}


def draw_image_feeds(*sizes: tuple[int, int, int]) -> list[Feeds]:
    return [{"pixel_values": draw_normal(batch_size, 3, height, width)} for batch_size, height, width in sizes]


def create_light_case(name: str, random_weights: bool) -> Case:
    """A classic image model from the onnx package. As shipped it takes one size, and every weight is 0.02."""
    source = LIGHT_MODEL_DIRECTORY / f"light_{name}.onnx"
    graph = onnx.load(source).graph
    initializer_names = {tensor.name for tensor in graph.initializer}
    (image,) = (value.name for value in graph.input if value.name not in initializer_names)
    if not random_weights:
        return Case(lambda path: source, [{image: draw_normal(1, 3, 224, 224)}])
    feeds = [{image: draw_normal(batch_size, 3, 224, 224)} for batch_size in (1, 2)]
    return Case(functools.partial(_write_randomized, source, image), feeds)


def _write_randomized(source: Path, image: str, path: Path) -> Path:
    """Store random weights, make the batch size dynamic, and end before the Softmax, which would hide most errors."""
    model, generator = onnx.load(source), np.random.default_rng(0)
    graph = model.graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor).copy() for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            shape = arrays.pop(node.input[0])
            values, fan_in = generator.random(shape, np.float32), int(np.prod(shape[1:]))
            arrays[node.output[0]] = values + 0.5 if fan_in == 1 else (2 * values - 1) * (3 / fan_in) ** 0.5
        elif node.op_type != "Softmax":
            nodes.append(node)
        if node.op_type == "Reshape" and arrays[node.input[1]][0] == 1:
            arrays[node.input[1]][0] = 0
    graph = onnx.helper.make_graph(
        nodes,
        graph.name,
        [onnx.helper.make_tensor_value_info(image, onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [onnx.helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    onnx.save(onnx.helper.make_model(graph, ir_version=7, opset_imports=model.opset_import), path)
    return path


def _create_pretrained_builder(
    class_name: str, repository: str, feeds: list[Feeds], **options: Any
) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import transformers

        model = getattr(transformers, class_name).from_pretrained(repository, **options)
        # An exporter may fold a weight norm in float32, and the file would then differ from the float64 original.
        for layer in list(filter(parametrize.is_parametrized, model.modules())):
            parametrize.remove_parametrizations(layer, "weight")
        return FirstOutput(model, list(feeds[0])).eval()

    return build


def build_timm_model(name: str) -> nn.Module:
    import timm

    torch.manual_seed(0)
    return perturb_weights(timm.create_model(name))


def _create_downloader(repository: str, file: str) -> Callable[[Path], Path]:
    return lambda path: Path(hf_hub_download(repository, file))


def _write_fused_minilm(path: Path) -> Path:
    from onnxruntime.transformers import optimizer

    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    optimizer.optimize_model(source, "bert", num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(str(path))
    return path


def _write_kokoro_without_vocoder(path: Path) -> Path:
    """The vocoder takes the phase of nearly empty STFT bins, so no two implementations agree on its samples."""
    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    pitch_and_features = ["/encoder/F0_proj/Conv_output_0", "/decoder/decoder/decode.3/Div_4_output_0"]
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, pitch_and_features))
    onnx.save(model, path)
    return path


def _create_published_cases() -> dict[str, Case]:
    sentences = [
        {**feeds, "token_type_ids": feeds["input_ids"] % 2} for feeds in (draw_text_feeds(2, 9), draw_text_feeds(3, 40))
    ]
    noiseless_scales = np.array([0, 1, 0], np.float32)
    phonemes = [
        {"input": draw_integers(100, 1, length), "input_lengths": np.array([length]), "scales": noiseless_scales}
        for length in (11, 37)
    ]
    kokoro_feeds = [
        {"input_ids": draw_integers(150, 1, length), "style": draw_normal(1, 256) / 10, "speed": np.ones(1, np.float32)}
        for length in (7, 20)
    ]
    piper = _create_downloader("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    return {
        "minilm": Case(_create_downloader("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), sentences),
        "minilm quantized": Case(
            _create_downloader("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), sentences, tolerance=1e-1
        ),
        "minilm fused": Case(_write_fused_minilm, sentences),
        "piper": Case(piper, phonemes),
        "kokoro before its vocoder": Case(_write_kokoro_without_vocoder, kokoro_feeds),
    }


def _create_export_cases() -> dict[str, Case]:
    sentences = [draw_text_feeds(2, 9), draw_text_feeds(3, 40)]
    square_images = draw_image_feeds((2, 224, 224), (3, 224, 224))
    rectangular_images = draw_image_feeds((2, 224, 224), (3, 160, 192))
    pairs = [
        {**draw_text_feeds(batch_size, length), "decoder_input_ids": draw_integers(30000, batch_size, target_length)}
        for batch_size, length, target_length in ((2, 9, 5), (3, 30, 12))
    ]
    speech = [
        {
            "input_features": draw_normal(batch_size, 80, 3000),
            "decoder_input_ids": draw_integers(50000, batch_size, length),
        }
        for batch_size, length in ((2, 5), (1, 9))
    ]
    waveforms = [{"input_values": draw_normal(batch_size, samples)} for batch_size, samples in ((2, 8000), (3, 12345))]
    no_cache = {"use_cache": False}
    pretrained: list[tuple[str, str, str, list[Feeds], dict[str, Any]]] = [
        ("distilgpt2", "AutoModelForCausalLM", "distilbert/distilgpt2", sentences, no_cache),
        ("bert-base", "AutoModel", "google-bert/bert-base-uncased", sentences, {"add_pooling_layer": False}),
        ("resnet-50", "AutoModelForImageClassification", "microsoft/resnet-50", rectangular_images, {}),
        ("vit-base", "AutoModelForImageClassification", "google/vit-base-patch16-224", square_images, {}),
        ("t5-small", "AutoModelForSeq2SeqLM", "google-t5/t5-small", pairs, no_cache),
        ("whisper-tiny", "AutoModel", "openai/whisper-tiny", speech, no_cache),
        ("wav2vec2-base", "AutoModelForCTC", "facebook/wav2vec2-base-960h", waveforms, {}),
    ]
    models = {
        name: (_create_pretrained_builder(class_name, source, feeds, **options), feeds)
        for name, class_name, source, feeds, options in pretrained
    }
    models["xcit_tiny"] = functools.partial(build_timm_model, "xcit_tiny_12_p16_224"), rectangular_images
    models["cait_xxs24"] = functools.partial(build_timm_model, "cait_xxs24_224"), square_images
    cases = {}
    for name, (build, feeds) in models.items():
        for exporter, dynamo in (("torchscript", False), ("dynamo", True)):
            if (name, exporter) in NOT_EXPORTABLE:
                continue
            cases[f"{name} {exporter}"] = create_export_case(build, feeds, dynamo)
            if name == "resnet-50":  # By default both exporters fold each BatchNorm into its convolution's weight.
                cases[f"{name} {exporter} unfolded"] = create_export_case(build, feeds, dynamo, fold_constants=False)
    return cases


def list_light_models() -> list[str]:
    return sorted(path.stem.removeprefix("light_") for path in LIGHT_MODEL_DIRECTORY.glob("light_*.onnx"))


def create_all_cases() -> dict[str, Case]:
    shipped = {f"light {name}": create_light_case(name, random_weights=False) for name in list_light_models()}
    randomized = {f"light {name} random": create_light_case(name, random_weights=True) for name in list_light_models()}
    return _create_published_cases() | _create_export_cases() | shipped | randomized

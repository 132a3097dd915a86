"""The models that `bench_onnx.py` times, with random weights, and their export to ONNX."""

from pathlib import Path

import torch
from model_zoo import FirstOutput, build_timm_model, create_export_case, draw_text_feeds, perturb_weights
from torch import Tensor, nn

TOKEN_COUNT = 128
TEXT_MODELS = ("minilm", "distilgpt2")
NAMES = ("xcit-tiny", "resnet-50", "vit", *TEXT_MODELS)  # the slowest to compile first


def _build_transformer(name: str) -> nn.Module:
    import transformers

    if name == "vit":
        return transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    if name == "distilgpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return transformers.BertModel(config, add_pooling_layer=False)


def build_original(name: str) -> nn.Module:
    torch.manual_seed(0)
    if name == "resnet-50":
        import torchvision

        return perturb_weights(torchvision.models.resnet50())
    if name == "xcit-tiny":
        return build_timm_model("xcit_tiny_12_p16_224")
    return perturb_weights(FirstOutput(_build_transformer(name), list(draw_inputs(name, 1))))


def draw_inputs(name: str, batch_size: int, token_count: int = TOKEN_COUNT) -> dict[str, Tensor]:
    """Return seeded inputs. The first sequence of a text batch is padded."""
    if name in TEXT_MODELS:
        return {key: torch.tensor(array) for key, array in draw_text_feeds(batch_size, token_count).items()}
    return {"pixel_values": torch.randn(batch_size, 3, 224, 224, generator=torch.Generator().manual_seed(batch_size))}


def export_model(name: str, path: Path, dynamo: bool) -> Path:
    feeds = [{key: x.numpy() for key, x in draw_inputs(name, *size).items()} for size in ((2, 9), (3, 12))]
    return create_export_case(lambda: build_original(name), feeds, dynamo).write(path)

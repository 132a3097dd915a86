"""Small versions of the models that `scripts/check_models.py` checks at full size."""

import pytest
import transformers
from torch import nn

import minigrad as mg
from scripts import model_zoo
from scripts.check_models import GRADIENT_TOLERANCE, compare_gradients, compute_output_errors
from scripts.model_zoo import (
    FirstOutput,
    create_export_case,
    draw_image_feeds,
    draw_normal,
    draw_text_feeds,
    perturb_weights,
)

SMALL_CONFIG = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT_FEEDS = [draw_text_feeds(2, 5, vocabulary_size=50), draw_text_feeds(3, 9, vocabulary_size=50)]


def make_hugging_face_case(model_type, feeds, **config):
    def build_model():
        transformers.set_seed(0)
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **config))
        return perturb_weights(FirstOutput(model, list(feeds[0])))

    return build_model, feeds


class AudioModel(nn.Module):
    """Covers the layers that transformers and ResNets do not use."""

    def __init__(self):
        super().__init__()
        transformers.set_seed(0)
        self.encoder = nn.Sequential(
            nn.ConvTranspose1d(2, 4, 4, 2, 1),
            nn.GroupNorm(2, 4),
            nn.Upsample(scale_factor=1.5, mode="linear"),
            nn.AvgPool1d(3, 2, 1),
        )
        self.lstm, self.gru = nn.LSTM(4, 3, bidirectional=True), nn.GRU(6, 5)

    def forward(self, waveform):
        return self.gru(self.lstm(self.encoder(waveform).permute(2, 0, 1))[0])[0]


MODELS = {
    "bert": make_hugging_face_case("bert", TEXT_FEEDS, vocab_size=50, intermediate_size=32, **SMALL_CONFIG),
    "gpt2": make_hugging_face_case("gpt2", TEXT_FEEDS, vocab_size=50, use_cache=False, **SMALL_CONFIG),
    "vit": make_hugging_face_case(
        "vit",
        draw_image_feeds((2, 16, 16), (3, 16, 16)),
        image_size=16,
        patch_size=8,
        intermediate_size=32,
        **SMALL_CONFIG,
    ),
    "resnet": make_hugging_face_case(
        "resnet", draw_image_feeds((2, 32, 32), (3, 24, 40)), embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]
    ),
    "audio": (
        lambda: perturb_weights(AudioModel()),
        [{"waveform": draw_normal(2, 2, 8)}, {"waveform": draw_normal(3, 2, 13)}],
    ),
}


@pytest.mark.parametrize(("name", "dynamo"), [*((name, False) for name in MODELS), ("gpt2", True), ("resnet", True)])
def test_exported_model_matches_onnx_runtime_and_original_gradients(name, dynamo, device, tmp_path):
    case = create_export_case(*MODELS[name], dynamo, fold_constants=name != "resnet")
    path = case.write(tmp_path / "model.onnx")
    module = mg.load_onnx(path, device)
    assert max(compute_output_errors(module.run, path, case.feeds)) <= case.tolerance
    gradients = compare_gradients(module, case.original(), case.feeds[0], device)
    assert gradients.error <= GRADIENT_TOLERANCE
    # ONNX stores the 12 tensors of the recurrent layers with their gates in another order.
    assert gradients.compared_count == gradients.weight_count - (12 if name == "audio" else 0)


@pytest.mark.parametrize("name", ["inception_v1", "shufflenet", "squeezenet"])
def test_light_models_with_random_weights(name, device, tmp_path):
    case = model_zoo.create_light_case(name, random_weights=True)
    path = case.write(tmp_path / "model.onnx")
    assert max(compute_output_errors(mg.load_onnx(path, device).run, path, case.feeds)) <= case.tolerance

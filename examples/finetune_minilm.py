"""Fine-tune MiniLM, directly from its ONNX file, in an ordinary PyTorch loop, and save it back.

The task needs no data set or tokenizer: classify which of four vocabulary ranges a sequence's tokens come from.

    python examples/finetune_minilm.py [MODEL.onnx] [--steps 30] [--out minilm-tuned.onnx]
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import minigrad as mg

CLASS_COUNT, HIDDEN_SIZE = 4, 384
FIRST_TOKEN, TOKENS_PER_CLASS = 2000, 50


def create_batch(batch_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    labels = torch.randint(CLASS_COUNT, (batch_size,), device=device)
    token_offsets = torch.randint(TOKENS_PER_CLASS, (batch_size, 12), device=device)
    return FIRST_TOKEN + labels[:, None] * TOKENS_PER_CLASS + token_offsets, labels


class Classifier(nn.Module):
    def __init__(self, path: str) -> None:
        super().__init__()
        self.encoder = mg.load_onnx(path)
        self.head = nn.Linear(HIDDEN_SIZE, CLASS_COUNT)

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.encoder(input_ids=ids, attention_mask=torch.ones_like(ids), token_type_ids=torch.zeros_like(ids))
        return self.head(hidden.mean(1))


def download_model() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Fine-tune MiniLM from its ONNX file.")
    parser.add_argument("model", nargs="?", help="default: download Xenova/all-MiniLM-L6-v2 (needs huggingface-hub)")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--out", default="minilm-tuned.onnx", help="where the tuned encoder is saved")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = Classifier(args.model or download_model()).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    test_ids, test_labels = create_batch(128, device)

    @torch.no_grad()
    def compute_accuracy() -> float:
        return (model(test_ids).argmax(1) == test_labels).float().mean().item()

    print(f"{sum(p.numel() for p in model.parameters()):,} parameters on {device}; accuracy {compute_accuracy():.0%}")
    for step in range(1, args.steps + 1):
        ids, labels = create_batch(16, device)
        loss = F.cross_entropy(model(ids), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 5 == 0:
            print(f"step {step:3}  loss {loss.item():.4f}")
    print(f"accuracy after fine-tuning {compute_accuracy():.0%}")

    model.encoder.save_onnx(args.out)
    model.encoder = mg.load_onnx(args.out, device)
    print(f"accuracy of {args.out} {compute_accuracy():.0%}")


if __name__ == "__main__":
    main()

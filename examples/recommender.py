"""Matrix factorization on skewed ids, in standard PyTorch with one added line.

A few items receive most of the ratings, which is the worst case for the gradient of `weight[ids]`. On a GPU,
`mg.accelerate()` computes that gradient with minigrad's kernels.

    python examples/recommender.py [--users 2000] [--items 1000] [--steps 300]
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import minigrad as mg

RANK, EMBEDDING_DIM, BATCH_SIZE, NOISE_STD = 4, 16, 4096, 0.1


class Ratings:
    """A rating is a dot product of latent factors, plus noise. The k-th item is rated 1/k as often as the first."""

    def __init__(self, user_count: int, item_count: int, device: torch.device) -> None:
        self.users, self.items = (torch.randn(n, RANK, device=device) / RANK**0.25 for n in (user_count, item_count))
        self.popularity = 1 / torch.arange(1, item_count + 1, device=device)

    def sample_batch(self, batch_size: int) -> tuple[Tensor, Tensor, Tensor]:
        items = torch.multinomial(self.popularity, batch_size, replacement=True)
        users = torch.randint_like(items, len(self.users))
        score = (self.users[users] * self.items[items]).sum(1)
        return users, items, score + NOISE_STD * torch.randn_like(score)


class Recommender(nn.Module):
    def __init__(self, user_count: int, item_count: int) -> None:
        super().__init__()
        self.users, self.items = (nn.Parameter(0.1 * torch.randn(n, EMBEDDING_DIM)) for n in (user_count, item_count))

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return (self.users[users] * self.items[items]).sum(1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a recommender on skewed ids.")
    parser.add_argument("--users", type=int, default=2000)
    parser.add_argument("--items", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    ratings, model = Ratings(args.users, args.items, device), Recommender(args.users, args.items).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    *test_ids, test_ratings = ratings.sample_batch(4 * BATCH_SIZE)

    def compute_rmse() -> float:
        return F.mse_loss(model(*test_ids), test_ratings).sqrt().item()

    print(f"on {device}; error before training {compute_rmse():.2f}")
    with mg.accelerate() as run:
        for step in range(1, args.steps + 1):
            *ids, rating = ratings.sample_batch(BATCH_SIZE)
            loss = F.mse_loss(model(*ids), rating)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 50 == 0:
                print(f"step {step:3}  loss {loss.item():.4f}")
    print(run.report())
    print(f"error after training {compute_rmse():.2f}")


if __name__ == "__main__":
    main()

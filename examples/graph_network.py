"""A GraphSAGE network that classifies the nodes of a skewed graph into communities.

A node's own features are noisy, so the network has to aggregate its neighbors'. `gather_reduce` averages them without
materializing a row per edge, and the two `IndexPlan`s sort the edges once for all steps.

    python examples/graph_network.py [--nodes 20000] [--steps 60]
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import minigrad as mg

CLASS_COUNT, FEATURE_COUNT, HIDDEN_SIZE, MEAN_DEGREE = 8, 16, 32, 12


def create_community_graph(node_count: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return features, labels, and the two endpoints of symmetric edges. Low ids are hubs; 80% join equal labels."""
    labels = torch.arange(node_count, device=device) % CLASS_COUNT
    features = torch.randn(node_count, FEATURE_COUNT, device=device) + F.one_hot(labels, FEATURE_COUNT)
    sources = torch.arange(node_count, device=device).repeat(MEAN_DEGREE // 2)
    has_equal_labels = torch.rand(len(sources), device=device) < 0.8
    target_labels = torch.where(has_equal_labels, labels[sources], torch.randint_like(sources, CLASS_COUNT))
    ranks_in_class = (torch.rand(len(sources), device=device) ** 3 * (node_count // CLASS_COUNT - 1)).long()
    targets = ranks_in_class * CLASS_COUNT + target_labels
    return features, labels, torch.cat([sources, targets]), torch.cat([targets, sources])


class SageLayer(nn.Module):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.self_linear = nn.Linear(in_features, out_features)
        self.neighbor_linear = nn.Linear(in_features, out_features, bias=False)

    def forward(self, x: Tensor, src: mg.IndexPlan, dst: mg.IndexPlan) -> Tensor:
        return self.self_linear(x) + self.neighbor_linear(mg.gather_reduce(x, src, dst, len(x), reduce="mean"))


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer1 = SageLayer(FEATURE_COUNT, HIDDEN_SIZE)
        self.relu = mg.nn.ReLU()
        self.layer2 = SageLayer(HIDDEN_SIZE, CLASS_COUNT)

    def forward(self, x: Tensor, src: mg.IndexPlan, dst: mg.IndexPlan) -> Tensor:
        return self.layer2(self.relu(self.layer1(x, src, dst)), src, dst)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a graph network on a skewed graph.")
    parser.add_argument("--nodes", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    features, labels, *edges = create_community_graph(args.nodes, device)
    src, dst = (mg.IndexPlan(endpoints, args.nodes) for endpoints in edges)
    model, train_count = Network().to(device), args.nodes // 2  # the other half's labels are held out
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    def compute_accuracy(scores: Tensor) -> float:
        return (scores.argmax(1) == labels)[train_count:].float().mean().item()

    baseline_accuracy = compute_accuracy(features[:, :CLASS_COUNT])
    print(f"{len(edges[0]):,} edges on {device}; best accuracy without them {baseline_accuracy:.0%}")
    for step in range(1, args.steps + 1):
        loss = F.cross_entropy(model(features, src, dst)[:train_count], labels[:train_count])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step:3}  loss {loss.item():.4f}")
    print(f"held-out accuracy {compute_accuracy(model(features, src, dst)):.0%}")


if __name__ == "__main__":
    main()

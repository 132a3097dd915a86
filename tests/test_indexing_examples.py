"""The graph network and the recommender learn."""

import re
import runpy
from pathlib import Path

import torch


def run_example(name, capsys, *argv):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))["main"](list(argv))
    return capsys.readouterr().out


def test_the_graph_network_learns_from_neighbors(capsys):
    baseline_accuracy, graph_accuracy = map(
        int, re.findall(r"(\d+)%", run_example("graph_network", capsys, "--nodes=2000", "--steps=40"))
    )
    assert baseline_accuracy < 45 and graph_accuracy > 80


def test_the_recommender_learns_the_latent_factors(capsys):
    output = run_example("recommender", capsys, "--users=300", "--items=200", "--steps=150")
    initial_rmse, final_rmse = map(float, re.findall(r"training ([\d.]+)", output))
    assert initial_rmse > 0.8 and final_rmse < 0.15
    assert bool(re.search(r"_index_put_impl_ +300  minigrad", output)) == torch.cuda.is_available()

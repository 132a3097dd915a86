"""Double DQN on CartPole, with prioritized replay. On a GPU each update is one CUDA graph.

python examples/dqn_cartpole.py [--steps 10000] [--seed 0]
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import minigrad as mg

ENV_COUNT, BATCH_SIZE, GAMMA = 8, 128, 0.99
FIELDS = {"obs": (4,), "act": ((), torch.int64), "reward": (), "next_obs": (4,), "done": ((), torch.bool)}


@mg.fuse
def compute_loss(
    q: Tensor, next_q: Tensor, target_next_q: Tensor, batch: dict[str, Tensor], weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the loss and new priorities. The online network selects the next action; the target network values it."""
    next_value = torch.where(next_q[:, 1] > next_q[:, 0], target_next_q[:, 1], target_next_q[:, 0])
    td_target = batch["reward"] + GAMMA * next_value * ~batch["done"]
    action_q = torch.where(batch["act"] == 1, q[:, 1], q[:, 0])
    return (weight * F.huber_loss(action_q, td_target, reduction="none")).mean(), (action_q - td_target).abs().detach()


def create_environments() -> gym.vector.VectorEnv:
    """Scale the observations (position, velocity, angle and angular velocity) to similar magnitudes."""
    scale = np.array([1, 1, 10, 1], np.float32)
    return gym.wrappers.vector.TransformObservation(gym.make_vec("CartPole-v1", ENV_COUNT), lambda obs: obs * scale)


@torch.no_grad()
def select_greedy_actions(net: nn.Module, obs: np.ndarray, device: torch.device) -> np.ndarray:
    return net(torch.as_tensor(obs, device=device)).argmax(1).cpu().numpy()


def evaluate_policy(net: nn.Module, device: torch.device) -> float:
    """Return the mean length of greedy episodes. A random policy lasts about 22 steps, and the maximum is 500."""
    envs, is_running, lengths = create_environments(), np.ones(ENV_COUNT, bool), np.zeros(ENV_COUNT)
    obs, _ = envs.reset(seed=1000)
    while is_running.any():
        obs, _, terminated, truncated, _ = envs.step(select_greedy_actions(net, obs, device))
        lengths += is_running
        is_running &= ~(terminated | truncated)
    return lengths.mean()


def train_agent(step_count: int, seed: int, device: torch.device, target_score: float = 475) -> list[float]:
    """Train until an evaluation reaches `target_score`, and return the scores of all evaluations."""
    torch.manual_seed(seed)
    online = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)).to(device)
    target = copy.deepcopy(online).requires_grad_(False)
    optimizer = torch.optim.Adam(online.parameters(), 1e-3, fused=True, capturable=device.type == "cuda")
    buffer = mg.ReplayBuffer(50_000, FIELDS, device, prioritized=True)

    @mg.capture
    def update_network() -> None:
        batch, index, weight = buffer.sample_with_weights(BATCH_SIZE)
        with torch.no_grad():
            next_q, target_next_q = online(batch["next_obs"]), target(batch["next_obs"])
        loss, priority = compute_loss(online(batch["obs"]), next_q, target_next_q, batch, weight)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        buffer.update_priorities(index, priority)

    envs, rng = create_environments(), np.random.default_rng(seed)
    obs, _ = envs.reset(seed=seed)
    is_active, scores = np.ones(ENV_COUNT, bool), []
    for step in range(step_count):
        is_exploring = rng.random(ENV_COUNT) < max(0.05, 1 - step / 500)
        act = np.where(is_exploring, rng.integers(2, size=ENV_COUNT), select_greedy_actions(online, obs, device))
        next_obs, reward, terminated, truncated, _ = envs.step(act)
        # The step after the end of an episode only resets the environment, so it is not a transition.
        buffer.add(
            **{name: x[is_active] for name, x in zip(FIELDS, (obs, act, reward, next_obs, terminated), strict=True)}
        )
        obs, is_active = next_obs, ~(terminated | truncated)
        buffer.beta = 0.4 + 0.6 * step / step_count
        update_network()
        if step % 25 == 0:
            target.load_state_dict(online.state_dict())
        if step % 250 == 0:
            scores.append(evaluate_policy(online, device))
            print(f"step {step:5}: {len(buffer):6} transitions, episodes last {scores[-1]:.0f} steps")
            if scores[-1] >= target_score:
                break
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    train_agent(args.steps, args.seed, torch.device("cuda" if torch.cuda.is_available() else "cpu"))

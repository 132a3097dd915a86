"""A DQN training step: sample 256 transitions, Huber loss on 17-256-256-6 networks, backward, fused Adam.

The loss has three variants, which fuse increasing parts of the networks. Each compiler is timed on all three.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import minigrad as mg
from minigrad.bench.harness import Run

OBSERVATION_SIZE, HIDDEN_SIZE, ACTION_COUNT, BATCH_SIZE, GAMMA = 17, 256, 6, 256, 0.99
FIELDS = {
    "obs": (OBSERVATION_SIZE,),
    "act": ((), torch.int64),
    "reward": (),
    "next_obs": (OBSERVATION_SIZE,),
    "done": ((), torch.bool),
}
LOSS_VARIANTS = ("modules", "head", "ends")

Batch = Mapping[str, Tensor]
Loss = Callable[[nn.Sequential, nn.Sequential, Batch], Tensor]


def compute_reference_loss(online: nn.Sequential, target: nn.Sequential, batch: Batch) -> Tensor:
    with torch.no_grad():
        target_q = batch["reward"] + GAMMA * target(batch["next_obs"]).amax(1) * ~batch["done"]
    return F.huber_loss(online(batch["obs"]).gather(1, batch["act"][:, None])[:, 0], target_q)


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear` as a multiplication and a sum, which a compiler can fuse with adjacent ops. For small layers only."""
    return (x[:, None, :] * weight).sum(2) + bias


def create_loss(variant: str, fuse: Callable[[Any], Any], device: torch.device) -> Loss:
    """Return the loss function, with `fuse` applied to each part that should be one kernel.

    The variant "modules" leaves the networks unfused. "head" fuses everything after their second matmul with the loss.
    "ends" also fuses the target network's first layer with the online network's first bias and ReLU.
    """
    actions = torch.arange(ACTION_COUNT, device=device)

    def compute_huber_loss(q: Tensor, next_q: Tensor, act: Tensor, reward: Tensor, done: Tensor) -> Tensor:
        action_q = torch.where(act[:, None] == actions, q, 0).sum(1)
        return F.huber_loss(action_q, reward + GAMMA * next_q.amax(1) * ~done)

    def compute_head(x: Tensor, y: Tensor, online: Sequence[Tensor], target: Sequence[Tensor], *rest: Tensor) -> Tensor:
        q, next_q = (
            _apply_linear((hidden + bias).relu(), *last) for hidden, (bias, *last) in [(x, online), (y, target)]
        )
        return compute_huber_loss(q, next_q, *rest)

    def compute_first_layers(matmul_output: Tensor, bias: Tensor, *target: Tensor) -> tuple[Tensor, Tensor]:
        return (matmul_output + bias).relu(), _apply_linear(*target).relu()

    fused_huber, fused_head, fused_first = fuse(compute_huber_loss), fuse(compute_head), fuse(compute_first_layers)

    def compute_loss(online: nn.Sequential, target: nn.Sequential, batch: Batch) -> Tensor:
        obs, next_obs, rest = batch["obs"], batch["next_obs"], (batch["act"], batch["reward"], batch["done"])
        if variant == "modules":
            return fused_huber(online(obs), target(next_obs), *rest)
        (w1, b1, w2, *tail), (v1, c1, v2, *target_tail) = online.parameters(), target.parameters()
        if variant == "head":
            x, y = F.linear(obs, w1, b1).relu(), F.linear(next_obs, v1, c1).relu()
        else:
            x, y = fused_first(F.linear(obs, w1), b1, next_obs, v1, c1)
        return fused_head(F.linear(x, w2), F.linear(y.detach(), v2), tail, target_tail, *rest)

    return compute_loss


def draw_transitions(count: int, device: torch.device) -> dict[str, Tensor]:
    obs, next_obs = torch.randn(2, count, OBSERVATION_SIZE, device=device)
    act, reward = torch.randint(ACTION_COUNT, (count,), device=device), torch.randn(count, device=device)
    return {"obs": obs, "act": act, "reward": reward, "next_obs": next_obs, "done": reward > 2}


class Learner:
    def __init__(self, device: torch.device) -> None:
        layers = (
            nn.Linear(OBSERVATION_SIZE, HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(HIDDEN_SIZE, ACTION_COUNT),
        )
        self.online = nn.Sequential(*layers).to(device)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.online.parameters(), 1e-4, fused=True, capturable=device.type == "cuda")

    def create_step(self, loss: Callable[[nn.Sequential, nn.Sequential], Tensor]) -> Run:
        def run() -> None:
            self.optimizer.zero_grad()
            loss(self.online, self.target).backward()
            self.optimizer.step()

        return run


def capture_cuda_graph(run: Run) -> Run:
    """Capture `run` with `torch.cuda.graph` after one warm-up call, and return a function that replays it unguarded."""
    side_stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        run()
    with torch.cuda.graph(graph, stream=side_stream):
        result = run()

    def replay(retained: Run = run) -> Any:  # keeps the tensors that the graph reads alive
        graph.replay()
        return result

    return replay


def _create_baseline_step(
    data: Batch, loss: Loss = compute_reference_loss, compile: Callable[[Any], Any] = lambda fn: fn
) -> Run:
    """Return the step in PyTorch alone, on a full buffer of packed rows. `compile` also covers the sampling."""
    packed = torch.column_stack([x.float() for x in data.values()])

    def sample_and_compute_loss(online: nn.Sequential, target: nn.Sequential) -> Tensor:
        rows = packed[torch.randint(len(packed), (BATCH_SIZE,), device=packed.device)]
        obs, act, reward, next_obs, done = rows.split([OBSERVATION_SIZE, 1, 1, OBSERVATION_SIZE, 1], dim=1)
        values = obs, act[:, 0].long(), reward[:, 0], next_obs, done[:, 0].bool()
        return loss(online, target, dict(zip(FIELDS, values, strict=True)))

    return Learner(packed.device).create_step(compile(sample_and_compute_loss))


def _create_minigrad_step(data: Batch, variant: str, check: bool = True) -> Run:
    device = data["obs"].device
    buffer = mg.ReplayBuffer(len(data["obs"]), FIELDS, device)
    learner, loss = Learner(device), create_loss(variant, mg.fuse, device)
    buffer.add(**data)
    step = mg.capture(learner.create_step(lambda online, target: loss(online, target, buffer.sample(BATCH_SIZE))))
    if check:
        _check_step(step, buffer, learner, data)
    return step


def _check_step(step: Run, buffer: Any, learner: Learner, data: Batch) -> None:
    """A replayed step must give the gradients of the reference loss in float64, and update the weights."""
    for _ in range(4):
        step()
    online, target = (copy.deepcopy(network).double() for network in (learner.online, learner.target))
    torch.manual_seed(1)
    index = buffer.sample_with_weights(BATCH_SIZE).index
    reference_loss = compute_reference_loss(
        online, target, {name: x[index].double() if x.is_floating_point() else x[index] for name, x in data.items()}
    )
    expected = [x.float() for x in torch.autograd.grad(reference_loss, list(online.parameters()))]
    torch.manual_seed(1)
    step()
    torch.testing.assert_close(
        [parameter.grad for parameter in learner.online.parameters()], expected, rtol=1e-4, atol=1e-6
    )
    if any(map(torch.equal, learner.online.parameters(), (parameter.float() for parameter in online.parameters()))):
        raise AssertionError("the step did not update every parameter")


def create_implementation(name: str, data: Batch, check: bool = True) -> Run:
    """Return the step of `name`, one of `IMPLEMENTATIONS`."""
    method, _, variant = name.partition(": ")
    if method == "minigrad":
        return _create_minigrad_step(data, variant, check)
    if method == "eager":
        return _create_baseline_step(data)
    if method == "CUDA graph":
        run = _create_baseline_step(data)
    else:
        loss = (
            compute_reference_loss if variant == "modules" else create_loss(variant, lambda fn: fn, data["obs"].device)
        )
        mode = "max-autotune-no-cudagraphs" if "autotune" in method else None
        run = _create_baseline_step(data, loss, lambda fn: torch.compile(fn, fullgraph=True, mode=mode))
    return capture_cuda_graph(run) if data["obs"].is_cuda else run


IMPLEMENTATIONS = (
    "eager",
    "CUDA graph",
    *(
        f"{method}: {variant}"
        for method in ("minigrad", "compile + graph", "autotune + graph")
        for variant in LOSS_VARIANTS
    ),
)

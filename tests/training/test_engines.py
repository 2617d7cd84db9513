"""Every engine, on one rank with accumulation and on two real ranks, against plain autograd and AdamW."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from training import engine_cases as cases
from training.engine_cases import ENGINES, POISONED_STEP, SEED, SETTINGS

from ssl3d.core.settings import derive_seed
from ssl3d.training import World

ALONE = World(0, 1, torch.device("cpu"))
pytestmark = pytest.mark.xdist_group("engines")


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    paths = os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*torchrun, *loopback, cases.__file__, folder], env=environment, check=True, timeout=600)
    return [torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)]


def adamw(named):
    def decays(name, parameter):
        return parameter.dim() > 1 and not name.endswith("token")

    groups = [
        {
            "params": [p for name, p in named.items() if decays(name, p) == wanted],
            "weight_decay": 0.05 * wanted,
        }
        for wanted in (True, False)
    ]
    return torch.optim.AdamW(groups)


def gan_backward(gan, points, real, players):
    """The textbook way: a loss for each player, differentiated for that player alone."""
    fake, _ = gan.generate(points)
    real_logits, fake_logits = gan.discriminator(points, real, fake)
    true, false = torch.ones_like(real_logits), torch.zeros_like(real_logits)
    entropy = F.binary_cross_entropy_with_logits
    losses = [
        entropy(fake_logits, true) + 10 * (fake - real).abs().mean(),
        entropy(real_logits, true) + entropy(fake_logits, false),
    ]
    for loss, player in zip(losses, players, strict=True):
        (loss / 2).backward(inputs=list(player.values()), retain_graph=True)


@functools.cache
def reference(pretext):
    objective = cases.objective_for(pretext)
    learning = {name: p for name, p in objective.named_parameters() if p.requires_grad}
    judge = {name: learning.pop(name) for name in list(learning) if name.startswith("discriminator")}
    players = [learning, judge] if judge else [learning]
    optimisers = [adamw(player) for player in players]
    history = []
    for step in range(SETTINGS.steps):
        objective.zero_grad()
        for place in (0, 1):
            torch.manual_seed(derive_seed(SEED, step, place))
            views = objective.prepare(cases.batch_of(step, place))
            if judge:
                gan_backward(objective, *views, players)
            else:
                (objective(views)["loss"] / 2).backward()
        norms = [torch.nn.utils.clip_grad_norm_(player.values(), SETTINGS.clip) for player in players]
        for optimiser, scale in zip(optimisers, (1, 0.1), strict=False):
            for group in optimiser.param_groups:
                group["lr"] = scale * SETTINGS.learning_rate(step)
            optimiser.step()
        if pretext == "byol":
            kept = objective.target.momentum((step + 1) / SETTINGS.steps)
            for online, target in objective.target.copy_of.items():
                target.copy_(kept * target + (1 - kept) * online.detach())
        weights = {name: p.detach().clone() for name, p in objective.named_parameters()}
        gradients = {name: p.grad.clone() for name, p in (learning | judge).items()}
        history.append((torch.stack(norms), gradients, weights))
    return history


def assert_follows_reference(states, pretext):
    history = reference(pretext)
    norms, gradients, _ = history[0]
    assert (norms > SETTINGS.clip).all()
    for name, gradient in gradients.items():  # Adam's first moment starts as a tenth of the clipped gradient
        torch.testing.assert_close(10 * states[0][f"moment1/{name}"], gradient, rtol=1e-3, atol=1e-6)
    # Adam makes full steps of a gradient that is pure rounding, as before a BatchNorm. Compare the rest.
    real = {name: gradient.abs() > 1e-5 for name, gradient in gradients.items()}
    if pretext == "byol":
        for name in list(real):
            copy = name.replace("encoder.", "target.network.0.", 1).replace(
                "projector.", "target.network.1.", 1
            )
            real[copy] = real[name]
    assert real.keys() == history[0][2].keys()
    for state, (norms, _, weights) in zip(states, history, strict=True):
        torch.testing.assert_close(state["norms"], norms, rtol=2e-3, atol=0)
        errors = torch.cat([(state[f"model/{name}"] - weights[name])[real[name]] for name in weights])
        # Once the weights differ by rounding, a ReLU or a maximum may fall the other way.
        allowed = SETTINGS.lr * (1 if state is states[0] else 5)
        assert errors.abs().max() < allowed / 10
        assert errors.abs().mean() < allowed / 1000
    assert states[-1]["applied_steps"] == SETTINGS.steps


def assert_skipped_one_step(states):
    before, after, last = states[POISONED_STEP - 1 : POISONED_STEP + 2]
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["norms"]
    assert any("running_var" in name and not torch.equal(after[name], last[name]) for name in last)
    assert all(value.isfinite().all() for value in last.values())
    assert last["applied_steps"] == SETTINGS.steps - 1


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("pretext", ["byol", "colorize"])
def test_one_rank_with_accumulation(pretext, engine):
    assert_follows_reference(cases.states(pretext, engine, ALONE), pretext)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("pretext", ["byol", "colorize"])
def test_two_ranks(two_ranks, pretext, engine):
    for rank in two_ranks:
        assert_follows_reference(rank[pretext, engine], pretext)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_non_finite_step_changes_nothing(engine):
    assert_skipped_one_step(cases.states("byol", engine, ALONE, poisoned=True))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_non_finite_step_on_one_rank_changes_nothing_on_either(two_ranks, engine):
    for rank in two_ranks:
        assert_skipped_one_step(rank["poisoned", engine])


@pytest.mark.parametrize("pretext", ["simclr", "swav", "jepa"])
def test_two_ranks_give_one_ranks_loss_and_gradient(two_ranks, pretext):
    expected = cases.whole_batch_gradient(pretext, ALONE)
    for rank in two_ranks:
        torch.testing.assert_close(rank[pretext], expected, rtol=1e-3, atol=1e-5)


def test_two_ranks_pass_the_check_of_a_loss_over_the_whole_batch(two_ranks):
    for rank in two_ranks:
        traced, eager = rank["checked"]
        assert (traced - eager).norm() < 1e-3 * eager.norm()


def test_deepspeed_stays_on_the_cpu_of_a_mac():
    script = """
import torch
torch.mps.current_allocated_memory = lambda: 0  # DeepSpeed knows Apple silicon by this call's success.
from training import engine_cases as cases
from ssl3d.training import World
last = cases.states("byol", "zero1", World(0, 1, torch.device("cpu")))[-1]
assert last["applied_steps"] == cases.SETTINGS.steps and all(value.is_cpu for value in last.values())
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

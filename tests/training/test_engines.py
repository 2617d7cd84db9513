"""Every engine, on one, two and three real ranks, against plain autograd and AdamW in one process."""

import functools
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tiny import ALONE, RUN, boxes, started
from torch.utils._pytree import tree_map
from training import engine_cases as cases
from training.engine_cases import ENGINES, POISONED_STEP, PRETEXTS, SEED, STEPS

from ssl3d.core.notation import read_assignments
from ssl3d.layers.sharing import BatchDivision
from ssl3d.models import open_model
from ssl3d.runs import Folder
from ssl3d.training import plan_run
from ssl3d.training.checkpoints import Checkpoints
from ssl3d.training.gradients import FastPathFailed


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def reached(folder):
    """For a number of ranks, what each of them reached in every case."""

    @functools.cache
    def on(ranks):
        if ranks == 3:
            on(2)  # They resume its checkpoints.
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        paths = os.pathsep.join(map(str, Path(__file__).parents[1:3]))
        environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
        if subprocess.run([*torchrun, *loopback, cases.__file__, folder], env=environment).returncode:
            return None
        return [torch.load(folder / f"{rank}-of-{ranks}.pt") for rank in range(ranks)]

    return lambda ranks, *case: [rank[case if case[1:] else case[0]] for rank in on(ranks)]


def joined(ranks):
    """The whole, flattened state after each step, from each rank's parts."""
    history = []
    for parts in list(zip(*ranks, strict=True))[:-1]:
        pieces = defaultdict(dict)
        for key, values in (item for part in parts for item in part.items()):
            name, _, start = key.partition("@")
            assert name == "norms" or int(start or 0) not in pieces[name], f"{key} is saved twice"
            pieces[name][int(start or 0)] = values.flatten()
        history.append({name: torch.cat([x for _, x in sorted(own.items())]) for name, own in pieces.items()})
    # Rank 0 is left with the weights that the state holds.
    for name, values in ranks[0][-1].items():
        assert torch.equal(values.flatten(), history[-1][f"model/{name}"])
    return history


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


def views_of(objective, pretext, step, place, team):
    """A micro-batch's views, as a team of that many ranks draws them."""
    batch, settings, parts = cases.batch_of(pretext, step, place), cases.settings_for(pretext), []
    for member in range(team):
        division = BatchDivision(
            settings.micro_batch, settings.micro_batches, place * team + member, team * settings.micro_batches
        )
        torch.manual_seed(*division.seeds(SEED, step))
        parts.append(objective.prepare(division.own_part(batch)))
    return tree_map(lambda *own: None if own[0] is None else torch.cat(own), *parts)


@functools.cache
def reference(pretext, teams):
    """`teams` is the number of ranks that share a micro-batch in each step."""
    objective, settings = cases.objective_for(pretext, max(teams)), cases.settings_for(pretext)
    learning = {name: p for name, p in objective.named_parameters() if p.requires_grad}
    judge = {name: learning.pop(name) for name in list(learning) if name.startswith("discriminator")}
    players = [learning, judge] if judge else [learning]
    optimisers = [adamw(player) for player in players]
    history = []
    for step, team in enumerate(teams):
        objective.zero_grad()
        for place in range(settings.micro_batches):
            views = views_of(objective, pretext, step, place, team)
            if judge:
                gan_backward(objective, *views, players)
            else:
                (objective(views)["loss"] / settings.micro_batches).backward()
        norms = [torch.nn.utils.clip_grad_norm_(player.values(), settings.clip) for player in players]
        for optimiser, scale in zip(optimisers, (1, 0.1), strict=False):
            for group in optimiser.param_groups:
                group["lr"] = scale * settings.learning_rate(step)
            optimiser.step()
        if pretext == "byol":
            kept = objective.target.momentum((step + 1) / STEPS)
            for online, target in objective.target.copy_of.items():
                target.copy_(kept * target + (1 - kept) * online.detach())
        weights = {name: p.detach().flatten().clone() for name, p in objective.named_parameters()}
        gradients = {name: p.grad.flatten().clone() for name, p in (learning | judge).items()}
        history.append((torch.stack(norms), gradients, weights))
    return history


def assert_follows_reference(states, pretext, *ranks):
    """`ranks` is their number in all steps, or in each."""
    settings = cases.settings_for(pretext)
    history = reference(pretext, tuple(settings.division(0, n).team_size for n in (ranks * STEPS)[:STEPS]))
    norms, gradients, _ = history[0]
    assert (norms > settings.clip).all() and len(states) == STEPS
    for name, gradient in gradients.items():  # Adam's first moment starts as a tenth of the clipped gradient.
        torch.testing.assert_close(10 * states[0][f"moment1/{name}"], gradient, rtol=1e-3, atol=2e-5)
    # Adam makes full steps of a gradient that is pure rounding, as before a BatchNorm. Compare the rest.
    real = {name: gradient.abs() > 5e-5 for name, gradient in gradients.items()}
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
        allowed = settings.lr * (1 if state is states[0] else 5)
        assert errors.abs().max() < allowed / 10
        assert errors.abs().mean() < allowed / 1000
    assert states[-1]["applied_steps"] == STEPS


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("pretext", PRETEXTS)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_engine_reaches_the_references_weights(reached, ranks, pretext, engine):
    parts = reached(ranks, pretext, engine) if ranks > 1 else [cases.states(pretext, ENGINES[engine], ALONE)]
    assert_follows_reference(joined(parts), pretext, ranks)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_non_finite_step_on_one_rank_changes_nothing_on_any(reached, engine):
    before, after, last = joined(reached(2, "poisoned", engine))[POISONED_STEP - 1 :]
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["norms"]
    assert any("running_var" in name and not torch.equal(after[name], last[name]) for name in last)
    assert all(value.isfinite().all() for value in last.values())
    assert last["applied_steps"] == STEPS - 1


@pytest.mark.parametrize("engine", ["ddp", "zero0-flat", "zero0", "zero2", "zero3"])
def test_gradients_that_travel_in_bf16_are_rounded_and_nothing_else(reached, engine):
    rounded, exact = (
        torch.cat([x for name, x in sorted(joined(reached(2, kind, engine))[0].items()) if "moment1" in name])
        for kind in ("bf16", "byol")
    )
    assert 2**-12 < (rounded - exact).norm() / exact.norm() < 2**-7


@pytest.mark.parametrize("engine", [name for name, strategy in ENGINES.items() if strategy.zero])
def test_under_zero_each_of_three_ranks_holds_and_saves_a_third(reached, engine):
    for kind in ("moment1/", "model/encoder."):
        held = [
            sum(x.numel() for name, x in rank[0].items() if kind in name)
            for rank in reached(3, "simclr", engine)
        ]
        assert max(held) < 0.45 * sum(held)


@pytest.mark.parametrize("source", ["zero3-2", "zero1-2", "ddp-2"])
def test_a_checkpoint_of_two_ranks_resumes_on_three_under_another_stage(reached, source):
    first = joined(reached(2, "simclr", source[:-2]))[:1]
    assert_follows_reference(first + joined(reached(3, "resumed", source)), "simclr", 2, 3, 3)


@pytest.mark.parametrize("engine", ["ddp-flat", "zero0"])
def test_a_stage_3_checkpoint_resumes_on_one_rank(reached, folder, engine):
    first = joined(reached(2, "byol", "zero3"))[:1]
    checkpoints = Checkpoints(folder / "byol-zero3-2", None, ALONE)
    assert checkpoints.newest_whole() == 1
    rest = joined([cases.states("byol", ENGINES[engine], ALONE, saved=checkpoints.load(1), first=1)])
    assert_follows_reference(first + rest, "byol", 1)


def test_a_sharded_checkpoint_is_a_model(reached, folder, workspace):
    state = joined(reached(2, "byol", "zero3"))[0]
    record = plan_run(workspace, read_assignments(["encoder=transformer", "pretext=byol", *RUN]))
    (run := Folder.of(workspace, record)).declare(record)
    shutil.copytree(folder / "byol-zero3-2", run.checkpoints)
    for name, tensor in open_model(f"{record.id}@1", workspace).weights.items():
        assert torch.equal(tensor.flatten(), state[f"model/{name}"])


def test_a_checkpoint_that_lacks_a_ranks_part_is_not_resumed(reached, folder):
    assert reached(2, "colorize", "zero2")
    (folder / "colorize-zero2-2" / "000000001.1.safetensors").unlink()
    assert Checkpoints(folder / "colorize-zero2-2", None, ALONE).newest_whole() == 0


@pytest.mark.parametrize("case", cases.SHARED, ids="-".join)
def test_three_ranks_give_a_micro_batchs_loss_gradient_and_statistics(reached, case):
    loss, gradient, statistics = cases.shared_gradient(*case, BatchDivision(8))
    losses, gradients, kept = zip(*reached(3, *case), strict=True)
    torch.testing.assert_close(sum(losses) / 3, loss, rtol=1e-3, atol=1e-5)
    assert (sum(gradients) / 3 - gradient).norm() < 5e-3 * gradient.norm()
    for own in kept:
        torch.testing.assert_close(own, statistics, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("swaps", [False, True])
def test_ranks_may_use_different_parameters_unless_zero_would_mix_them_up(reached, swaps):
    for moments in reached(2, "branching", "zero0", swaps):
        torch.testing.assert_close(moments, cases.branching_moments(ALONE, swaps=swaps))
    for engine in ("zero2", "zero3"):
        assert all("Set engine.zero=0" in answer for answer in reached(2, "branching", engine, swaps))


def test_a_failed_accumulation_does_not_spoil_the_next_run():
    objective, settings = cases.objective_for("byol", 1), cases.settings_for("byol")
    with pytest.raises(KeyError), started(objective, settings, step="module") as engine:
        engine.step(0, [{}, {}])
    assert cases.states("byol", ENGINES["ddp-flat"], ALONE)[-2]["applied_steps"] == STEPS


def test_shapes_that_change_with_the_data_are_not_compiled():
    class Sampling(cases.Plugin):
        def prepare(self, batch):
            return batch["points"] + 0.1 * torch.randn(batch["points"].shape)

    with (
        cases.traced(),
        started(Sampling(), cases.settings_for("simclr"), step="module") as engine,
        pytest.raises(FastPathFailed, match="recompile"),
    ):
        engine.gradients.speed_up(boxes(), compile=True, graph=False)


def test_a_compiled_step_shares_its_statistics_and_its_loss(reached):
    assert_follows_reference(joined(reached(2, "compiled")), "simclr", 2)


@pytest.mark.parametrize("engine", ["zero0", "zero3"])
def test_the_real_module_compiles_once_and_in_regions(engine):
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    with cases.traced():
        assert_follows_reference(
            joined([cases.states("simclr", ENGINES[engine], ALONE, compile=True)]), "simclr", 1
        )
    assert 3 <= graphs["unique_graphs"] - before <= 6


def test_deepspeed_stays_on_the_cpu_of_a_mac_and_brings_no_mlflow():
    script = """
import sys, torch
torch.mps.current_allocated_memory = lambda: 0  # DeepSpeed knows Apple silicon by this call's success.
from training import engine_cases as cases
from ssl3d.training import World
last = cases.states("byol", cases.ENGINES["zero1"], World(0, 1, torch.device("cpu")))[-2]
assert last["applied_steps"] == cases.STEPS and all(value.is_cpu for value in last.values())
assert "mlflow" not in sys.modules
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

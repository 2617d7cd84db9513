"""The start-up check of the fast path, and what becomes of the fast path's errors."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import tiny
import torch
from tiny import POINTS, boxes, pretext_over
from torch import nn

from ssl3d.core.errors import Stopped
from ssl3d.encoders import ENCODERS
from ssl3d.evaluation.finetune import Classification
from ssl3d.evaluation.partseg import Segmentation
from ssl3d.geometry import KernelFailed
from ssl3d.layers import full_precision, recompute_activations
from ssl3d.models.networks import Classifier, PointLabeller
from ssl3d.pretexts import Objective
from ssl3d.training import TrainSettings, World, gradients
from ssl3d.training.gradients import FastPathFailed

FAMILIES = ["pointnet", "pointnet2", "dgcnn", "transformer", "pointmlp"]
ALONE = World(0, 1, torch.device("cpu"))
GPU = World(0, 1, torch.device("cuda", 0))


def objective_for(encoder, method):
    if method not in ("finetune", "partseg"):
        return pretext_over(encoder, method)
    torch.manual_seed(0)
    network = ENCODERS.resolve({"name": encoder, "preset": "tiny"}).build()
    if method == "finetune":
        return Classification(Classifier(network, 3), POINTS)
    return Segmentation(PointLabeller(network, 16, 3), None, POINTS)


def labelled(seed=0, device="cpu"):
    batch = boxes(seed=seed, device=device)
    return batch | {"label": batch["points"].std(1).argmax(1), "parts": batch["points"].abs().argmax(2)}


def started(objective, precision="bf16", world=ALONE):
    settings = TrainSettings(steps=20, batch_size=8, precision=precision)
    return tiny.started(objective, settings, world)


def with_gradient_times(factor, loss):
    return loss.detach() + factor * (loss - loss.detach())


@pytest.fixture
def compiler(monkeypatch):
    """Replaces the compiler by one that rounds otherwise (in fp32), draws otherwise, and edits the loss."""

    def install(engine, edit=lambda loss: loss):
        def forward(views):
            torch.rand(1)
            return {"loss": edit(engine.objective(views)["loss"])}

        monkeypatch.setattr(torch, "compile", lambda *_, **__: forward)

    return install


@pytest.mark.parametrize("encoder", FAMILIES)
@pytest.mark.parametrize("method", ["byol", "mae", "colorize", "finetune", "partseg"])
def test_the_right_gradient_passes_and_the_check_leaves_no_trace(compiler, encoder, method):
    with started(objective_for(encoder, method)) as engine:
        compiler(engine)
        for step in range(3):
            engine.step(step, [labelled(step)])
        before = {name: value.clone() for name, value in engine.state().items()}
        engine.gradients.speed_up(labelled(), compile=True, graph=False)
        assert all(torch.equal(value, before[name]) for name, value in engine.state().items())


@pytest.mark.parametrize("encoder", FAMILIES)
@pytest.mark.parametrize("method", ["byol", "finetune"])
@pytest.mark.parametrize(
    ("factor", "reason"), [(0, "0.00 times"), (0.5, r"0\.[45]\d times"), (-1, r"1[4-8]\d° away")]
)
def test_a_zero_halved_or_reversed_gradient_is_rejected(compiler, encoder, method, factor, reason):
    with started(objective_for(encoder, method)) as engine:
        compiler(engine, lambda loss: with_gradient_times(factor, loss))
        with pytest.raises(FastPathFailed, match=f"^The compiled step's gradient .*{reason}"):
            engine.gradients.speed_up(labelled(), compile=True, graph=False)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [(lambda loss: loss + 0.3, "loss is"), (lambda loss: with_gradient_times(torch.nan, loss), "not finite")],
)
def test_a_wrong_loss_or_nan_is_rejected(compiler, edit, reason):
    with started(objective_for("transformer", "mae")) as engine:
        compiler(engine, edit)
        with pytest.raises(FastPathFailed, match=reason):
            engine.gradients.speed_up(labelled(), compile=True, graph=False)


def test_a_fault_in_a_part_with_a_small_gradient_is_rejected(monkeypatch):
    class Lopsided(Plugin):
        def forward(self, points):
            return {"loss": super().forward(points)["loss"] + 1e-6 * self.faint.sum()}

    objective = Lopsided()
    objective.faint = nn.Parameter(torch.ones(4))

    def compiled(views):
        return {"loss": objective(views)["loss"] - 2e-6 * objective.faint.sum()}

    monkeypatch.setattr(torch, "compile", lambda *_, **__: compiled)
    with started(objective) as engine, pytest.raises(FastPathFailed, match="for 'faint' points 180°"):
        engine.gradients.speed_up(boxes(), compile=True, graph=False)


def test_a_graph_that_ignores_its_input_is_rejected(monkeypatch):
    monkeypatch.setattr(gradients, "capture", lambda compute, example: lambda _: compute(example))
    with (
        started(objective_for("pointnet", "simclr")) as engine,
        pytest.raises(FastPathFailed, match="graphed"),
    ):
        engine.gradients.speed_up(labelled(), compile=False, graph=True)


def test_a_rank_that_rejects_the_step_does_as_many_passes_as_the_others(compiler, monkeypatch):
    monkeypatch.setattr(gradients, "capture", lambda compute, _: compute)

    def passes(factor):
        with started(objective_for("pointnet", "simclr")) as engine:
            calls = []
            engine.objective.register_forward_hook(lambda *_: calls.append(None))
            compiler(engine, lambda loss: with_gradient_times(factor, loss))
            with nullcontext() if factor == 1 else pytest.raises(FastPathFailed, match="compiled"):
                engine.gradients.speed_up(labelled(), compile=True, graph=True)
        return len(calls)

    assert passes(0) == passes(1)


@pytest.mark.parametrize(
    ("encoder", "method", "precision", "recomputing"),
    [("transformer", "finetune", "bf16", False), ("pointnet-plain", "partseg", "fp32", True)],
)
def test_the_real_inductor_compiles_once_passes_and_trains_with_dropout(
    request, encoder, method, precision, recomputing
):
    recompute_activations(recomputing)
    request.addfinalizer(lambda: recompute_activations(False))
    with started(objective_for(encoder, method), precision) as engine:
        eager = [engine.gradients(labelled(), seed) for seed in (1, 2)]
        engine.gradients.speed_up(labelled(), compile=True, graph=False)
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled = engine.gradients(labelled(), 1).gradient
            losses = [float(engine.step(step, [labelled()])["loss"]) for step in range(20)]
    same_draws, other_draws = (torch.cosine_similarity(compiled, step.gradient, 0) for step in eager)
    assert same_draws > 0.9 > other_draws
    assert sum(losses[-5:]) < sum(losses[:5])


class Plugin(Objective):
    """An fp32 product beside buffers that are infinite, or huge, by design."""

    def __init__(self):
        super().__init__()
        self.map = nn.Linear(3, 4)
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))
        self.register_buffer("floor", torch.full((4,), torch.finfo(torch.float32).min))
        self.register_buffer("mean", torch.zeros(()))

    def prepare(self, batch):
        return batch["points"].float()

    def forward(self, points):
        self.mean.lerp_(points.mean(), 0.1)
        with full_precision(points):
            logits = (self.map(points.nan_to_num()) + self.mask).maximum(self.floor)
        return {"loss": -logits.softmax(-1)[..., 0].mean()}


def test_a_buffer_may_be_infinite_but_may_not_become_so():
    with started(Plugin()) as engine:
        batch = boxes()
        engine.step(0, [batch])
        assert engine.optimiser.applied_steps == 1
        batch["points"][0] = torch.nan
        engine.step(1, [batch])
        assert engine.optimiser.applied_steps == 1 and engine.objective.mean.isfinite()


def test_the_compiled_backward_pass_of_an_fp32_part_stays_in_fp32(monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, fullgraph=True, backend="aot_eager"))
    with started(Plugin()) as engine:
        eager = engine.gradients(boxes(), 0).gradient
        engine.gradients.speed_up(boxes(), compile=True, graph=False)
        torch.testing.assert_close(engine.gradients(boxes(), 0).gradient, eager, rtol=1e-5, atol=1e-8)


def test_a_step_that_cannot_be_compiled_fails_in_one_line():
    class Branching(Plugin):
        def forward(self, points):
            return super().forward(points if points.sum() > 0 else -points)

    with (
        started(Branching()) as engine,
        pytest.raises(FastPathFailed, match=r"^Compiling.*branching") as failure,
    ):
        engine.gradients.speed_up(boxes(), compile=True, graph=False)
    assert "\n" not in str(failure.value)


@pytest.mark.parametrize(
    ("cause", "raised"),
    [
        (RuntimeError("not permitted when stream is capturing"), FastPathFailed),
        (torch.OutOfMemoryError(), torch.OutOfMemoryError),
        (KernelFailed(), KernelFailed),
    ],
)
def test_a_failed_capture_is_the_fast_paths_fault_unless_memory_or_a_kernel_failed(
    monkeypatch, cause, raised
):
    def capture(*_):
        try:
            raise cause
        finally:
            raise RuntimeError("The capture was invalidated\nCompile with TORCH_USE_CUDA_DSA")

    monkeypatch.setattr(gradients, "capture", capture)
    with started(Plugin()) as engine, pytest.raises(raised):
        engine.gradients.speed_up(boxes(), compile=False, graph=True)


@pytest.mark.parametrize("ending", [None, Stopped(15), ValueError()])
def test_the_graph_ends_with_the_engine(ending):
    resets = []
    with pytest.raises(type(ending)) if ending else nullcontext(), started(Plugin()) as engine:
        engine.gradients.compute = gradients.Replay(
            SimpleNamespace(reset=lambda: resets.append(None)), {}, None
        )
        if ending:
            raise ending
    assert len(resets) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("encoder", FAMILIES)
@pytest.mark.parametrize("method", ["finetune", "partseg"])
def test_on_a_gpu_a_task_passes_and_then_draws_its_dropout(encoder, method):
    batch = labelled(device=GPU.device)
    with started(objective_for(encoder, method), "mixed", GPU) as engine:
        engine.gradients.speed_up(batch, compile=True, graph=True)
        first, again, other = (float(engine.gradients(batch, seed).scalars["loss"]) for seed in (1, 1, 2))
    assert first == pytest.approx(again, rel=1e-3) and first != other


@pytest.mark.gpu
@pytest.mark.parametrize("encoder", FAMILIES)
@pytest.mark.parametrize("factor", [0, 0.5, -1])
def test_on_a_gpu_a_wrong_graph_is_rejected(monkeypatch, encoder, factor):
    capture = gradients.capture

    def faulty(compute, example):
        return capture(
            lambda batch: (step := compute(batch))._replace(gradient=factor * step.gradient), example
        )

    monkeypatch.setattr(gradients, "capture", faulty)
    with started(objective_for(encoder, "byol"), "mixed", GPU) as engine, pytest.raises(FastPathFailed):
        engine.gradients.speed_up(labelled(device=GPU.device), compile=False, graph=True)

"""Parametrised over both registries: registering an encoder or a pretext tests it."""

import pytest
import torch
from tiny import LEARNING, PAIRS, TRAINED, boxes, pretext_over, started
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from ssl3d.data import GENERATORS
from ssl3d.geometry import Patches, make_patches
from ssl3d.pretexts.masks import split_patches
from ssl3d.training import TrainSettings, World

VARIANTS = [
    ("byol", {"mask": "token"}),
    ("simsiam", {"mask": "dropout", "crop": 0.8}),
    ("simclr", {"region_weight": 1, "regions": 4}),
    (
        "simclr",
        {
            "stretch": 1.5,
            "mirror": True,
            "warp": 0.3,
            "cut": 0.3,
            "one_side": 0.5,
            "holes": 0.5,
            "clutter": 0.2,
        },
    ),
    ("jepa", {"masking": "block"}),
    ("colorize", {"adversarial": False}),
    ("mae+simclr:0.5", {}),
]
# Tiny, the larger Transformers are the same network as `transformer`.
FAMILIES = [name for name in LEARNING if not name.startswith("transformer-")]
CASES = [(*pair, {}) for pair in PAIRS] + [(name, *variant) for name in FAMILIES for variant in VARIANTS]
every_case = pytest.mark.parametrize(
    ("encoder", "pretext", "values"), CASES, ids=["-".join([e, p, *v]) for e, p, v in CASES]
)


@every_case
def test_every_parameter_gets_a_gradient_and_the_loss_falls(encoder, pretext, values):
    objective = pretext_over(encoder, pretext, **values)
    torch.manual_seed(1)
    views = objective.prepare(boxes())
    learning = {name: p for name, p in objective.named_parameters() if p.requires_grad}
    optimiser = torch.optim.Adam(learning.values(), 2e-3, fused=True)
    losses, moved = [], set()
    for _ in range(8):
        torch.manual_seed(2)
        loss = objective(views)["loss"]
        optimiser.zero_grad()
        loss.backward()
        assert not [name for name, p in learning.items() if p.grad is None or not p.grad.isfinite().all()]
        moved |= {name for name, p in learning.items() if p.grad.any()}
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    # BatchNorm cancels a bias that stands just before it.
    assert not [name for name in learning if name not in moved and not name.endswith("bias")]


@every_case
def test_the_views_have_fixed_shapes_and_the_loss_is_finite_in_bf16(encoder, pretext, values):
    """Fake tensors have no values: reading one back, or a shape that depends on one, raises."""
    objective = pretext_over(encoder, pretext, **values)
    batch = boxes(2)
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode:
        views = objective.prepare({name: mode.from_tensor(values) for name, values in batch.items()})
    real = objective.prepare(batch)
    assert tree_map_only(torch.Tensor, torch.Tensor.size, views) == tree_map_only(
        torch.Tensor, torch.Tensor.size, real
    )

    with torch.autocast("cpu", torch.bfloat16):
        scalars = objective(real)
    scalars["loss"].backward()
    assert scalars["loss"].dtype == torch.float32
    assert all(value.shape == () and value.isfinite() for value in scalars.values())


# Tracing is slow. One family has every pretext, and each has the three that use all of an encoder's methods.
TRACED = [case for case in CASES if case[0] == "transformer"] + [
    (name, *variant)
    for name in FAMILIES
    for variant in [("simclr", {"region_weight": 1, "regions": 4}), ("jepa", {}), ("colorize", {})]
    if name not in ("transformer", "pointnet-plain", "pointmlp-elite")  # The last two share another's code.
]


@pytest.mark.parametrize(("encoder", "pretext", "values"), TRACED)
def test_the_loss_is_one_graph_that_never_asks_the_host(encoder, pretext, values):
    objective = pretext_over(encoder, pretext, **values)
    torch.compiler.reset()
    graphs = []
    forward = torch.compile(
        objective, fullgraph=True, dynamic=False, backend=lambda g, _: graphs.append(g) or g
    )
    views = objective.prepare(boxes(2))
    with torch.autocast("cpu", torch.bfloat16):
        forward(views)["loss"].backward()
    assert len(graphs) == 1
    assert not [node for node in graphs[0].graph.nodes if node.target in ("item", "tolist", "nonzero", "cpu")]


@pytest.mark.parametrize("encoder", FAMILIES)
@pytest.mark.parametrize("pretext", ["mae", "jepa"])
def test_no_hidden_patch_reaches_the_encoder(encoder, pretext):
    objective = pretext_over(encoder, pretext)
    split = objective.prepare(boxes())
    elsewhere = split._replace(
        hidden=Patches(split.hidden.centres + 1, torch.randn_like(split.hidden.points))
    )
    seen = []
    encode = objective.encoder.encode_patches
    objective.encoder.encode_patches = lambda patches: seen.append(encode(patches)) or seen[-1]
    losses = []
    for views in (split, elsewhere):
        torch.manual_seed(0)
        losses.append(objective(views)["loss"])
    assert len(seen) == 2
    assert losses[0] != losses[1]
    assert torch.equal(seen[0].pooled, seen[1].pooled)
    assert all(torch.equal(a.features, b.features) for a, b in zip(*(x.levels for x in seen), strict=True))


def test_about_half_of_the_hidden_points_also_lie_in_visible_patches():
    """Patches overlap, as in Point-MAE. `docs/methods.md` gives this share."""
    torch.manual_seed(0)
    points = GENERATORS.resolve("composite").batch(32, torch.Generator().manual_seed(0))["points"][:, :1024]
    visible, hidden = split_patches(make_patches(points.float(), 64, 32), 0.6)
    distances = torch.cdist(hidden.cloud().double(), visible.cloud().double()).amin(2)
    assert 0.4 < (distances < 1e-5).float().mean() < 0.6


@pytest.mark.parametrize("pretext", [*TRAINED, "mae+byol"])
def test_a_pretext_illustrates_itself(pretext):
    with torch.no_grad():
        columns = pretext_over("pointnet", pretext).eval().illustrate(boxes(4))
    assert len(columns) >= 2
    assert all(part.shape[::2] == (4, 3) for column in columns.values() for part in column)


@pytest.mark.gpu
@every_case
@pytest.mark.parametrize("compile", [False, True], ids=["graph", "compiled"])
def test_the_graphed_step_has_the_eager_gradient_and_learns(encoder, pretext, values, compile):
    if compile and (values or pretext not in ("mae", "byol") or encoder not in FAMILIES):
        pytest.skip("compiling every pair would take an hour")
    steps = 200  # SimSiam's loss takes that long to leave its noise
    settings = TrainSettings(steps=steps, batch_size=16, lr=3e-3, compile=compile)
    world = World(0, 1, torch.device("cuda", 0))
    batch = boxes(16, device=world.device)
    with started(pretext_over(encoder, pretext, **values), settings, world, zero=0) as engine:
        eager = engine.gradients(batch, seed=5).gradient
        engine.gradients.speed_up(batch, compile=compile, graph=True)  # It compares the two steps itself.
        if not compile:
            assert torch.cosine_similarity(engine.gradients(batch, seed=5).gradient, eager, 0) > 0.99
        torch.cuda.set_sync_debug_mode("error")
        try:
            losses = torch.stack([engine.step(step, [batch])["loss"].clone() for step in range(steps)])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert engine.optimiser.applied_steps == steps
    assert losses[-15:].mean() < losses[:15].mean()

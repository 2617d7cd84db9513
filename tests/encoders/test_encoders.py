"""The contract, for every registered encoder."""

import pytest
import torch
from tiny import LEARNING

from ssl3d.core.errors import BadInput
from ssl3d.core.settings import digest
from ssl3d.encoders import ENCODERS, PointDecoder
from ssl3d.encoders.features import pooled_features
from ssl3d.geometry import make_patches

# The larger Transformers are the same network once they are tiny.
VARIANTS = [{"name": name} for name in LEARNING if not name.startswith("transformer-")]
VARIANTS += [{"name": "pointnet2", "multi_scale": True}, {"name": "transformer", "pooling": "mean"}]
every_encoder = pytest.mark.parametrize("variant", VARIANTS, ids=lambda v: "-".join(map(str, v.values())))


def tiny(variant, **values):
    return ENCODERS.resolve({**variant, "preset": "tiny", **values})


def build(settings):
    torch.manual_seed(0)
    return settings.build()


def clouds(count=4, points=64):
    return torch.rand(count, points, 3, generator=torch.Generator().manual_seed(1)) * 2 - 1


def score(features):
    """A loss that BN does not make constant."""
    return (features.float() * torch.arange(features.numel()).view(features.shape).sin()).sum()


def train_once(encoder, points, run=None):
    """The features, gradients and buffers after one training pass."""
    torch.manual_seed(2)
    encoding = (encoder if run is None else run)(points)
    (score(encoding.pooled) + encoding.penalty).backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in encoder.parameters()])
    return encoding.pooled.detach(), gradients, torch.cat([buffer.flatten() for buffer in encoder.buffers()])


def assert_alike(first, second, tolerance):
    for one, other in zip(first, second, strict=True):
        assert (one - other).norm() <= tolerance * other.norm()


def assert_weights_learn(module):
    for name, parameter in module.named_parameters():
        assert parameter.grad is not None, name
        # BN cancels whatever is added just ahead of it.
        assert name.endswith(("bias", "shift")) or parameter.grad.any(), name


@pytest.mark.parametrize(
    ("choice", "parameters", "width"),
    [
        ("pointnet", 2_803_529, 1024),
        ("pointnet-plain", 143_104, 1024),
        ("pointnet2", 807_936, 1024),
        ("dgcnn", 617_856, 2048),
        ("transformer", 21_825_792, 768),
        ({"name": "transformer", "pooling": "mean"}, 21_825_024, 768),
        ("transformer-base", 85_820_928, 1536),
        ("transformer-large", 303_195_136, 2048),
        ("pointmlp", 12_570_560, 1024),
        ("pointmlp-elite", 441_504, 256),
        ("surfelnet", 188_672, 3072),
    ],
)
def test_sizes(choice, parameters, width):
    with torch.device("meta"):
        encoder = ENCODERS.resolve(choice).build()
    assert sum(parameter.numel() for parameter in encoder.parameters()) == parameters
    assert encoder.pooled_width == width


@every_encoder
@pytest.mark.parametrize("preset", ["tiny", "small"])
def test_shapes_at_any_number_of_points(variant, preset):
    settings = tiny(variant, preset=preset)
    encoder = build(settings)
    for count in (settings.fewest_points, 51, 300):
        encoding = encoder(clouds(3, count))
        assert encoding.pooled.shape == (3, encoder.pooled_width)
        assert tuple(level.features.shape[2] for level in encoding.levels) == encoder.level_widths
        assert all(level.points.shape == (*level.features.shape[:2], 3) for level in encoding.levels)


@every_encoder
def test_too_few_points_and_other_shapes_are_refused(variant):
    encoder = build(tiny(variant))
    with pytest.raises(BadInput, match=f"at least {encoder.settings.fewest_points} points"):
        encoder(clouds(2, encoder.settings.fewest_points - 1))
    with pytest.raises(BadInput, match=r"\(B, N, 3\)"):
        encoder(clouds().mT)


@every_encoder
def test_every_parameter_learns_through_pooled_features(variant):
    encoder = build(tiny(variant).trained_through(pooled=True))
    train_once(encoder, clouds())
    assert_weights_learn(encoder)


@every_encoder
def test_every_parameter_learns_through_tokens(variant):
    encoder = build(tiny(variant).trained_through(pooled=False))
    patches = make_patches(clouds(), 3, 8)
    tokens = encoder.tokens(encoder.encode_patches(patches), patches.centres)
    assert tokens.shape == encoder.token_layers(patches)[-1].shape == (4, 3, encoder.token_width)
    score(tokens).backward()
    assert_weights_learn(encoder)


@every_encoder
def test_the_decoder_uses_the_whole_encoder(variant):
    encoder, points = build(tiny(variant)), clouds()
    decoder = PointDecoder(encoder, width=8)
    features = decoder(points, encoder(points))
    assert features.shape == (4, 64, 8)
    score(features).backward()
    assert_weights_learn(torch.nn.ModuleList([encoder, decoder]))


@every_encoder
@torch.no_grad()
def test_evaluation_does_not_depend_on_the_batch_or_its_chunks(variant, monkeypatch):
    encoder, points = build(tiny(variant)), clouds()
    encoder(points)
    together = encoder.eval()(points).pooled
    assert_alike([encoder(cloud[None]).pooled[0] for cloud in points], together, 1e-5)
    monkeypatch.setattr("ssl3d.layers.memory._CHUNK_VALUES", 1)
    assert_alike(encoder(points).pooled, together, 1e-5)


@every_encoder
def test_checkpointing_changes_nothing(variant):
    plain, lean = tiny(variant), tiny(variant, checkpointing=True)
    assert digest(plain) == digest(lean)
    assert_alike(train_once(build(lean), clouds()), train_once(build(plain), clouds()), 1e-6)


@every_encoder
def test_checkpointing_keeps_fewer_activations(variant):
    def kept(checkpointing):
        sizes = []
        encoder = build(tiny(variant, checkpointing=checkpointing))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
            encoder(clouds())
        return sum(sizes)

    assert kept(True) < kept(False) / 2


@every_encoder
def test_one_traced_graph_trains_like_eager_mode(variant):
    # Tracing is slow, so of two variants of a network one is traced with checkpointing.
    lean = variant["name"] in ("pointnet-plain", "pointmlp") or len(variant) > 1
    torch.compiler.reset()
    encoder = build(tiny(variant, checkpointing=lean))
    traced = torch.compile(encoder, fullgraph=True, backend="aot_eager")
    assert_alike(train_once(encoder, clouds(), traced), train_once(build(tiny(variant)), clouds()), 1e-3)


@every_encoder
def test_bf16_keeps_coordinates_and_statistics_in_fp32(variant):
    exact, rounded, points = build(tiny(variant)), build(tiny(variant)), clouds(16)
    features, _, statistics = train_once(exact, points)
    with torch.autocast("cpu", torch.bfloat16):
        torch.manual_seed(2)
        encoding = rounded(points)
        buffers = torch.cat([buffer.flatten() for buffer in rounded.buffers()])
        decoded = PointDecoder(rounded, 8)(points, encoding)
    score(decoded).backward()
    assert all(level.points.dtype == torch.float32 for level in encoding.levels)
    assert all(parameter.grad.isfinite().all() for parameter in rounded.parameters())
    assert_alike([encoding.pooled], [features], 0.3)  # deep, untrained BN networks amplify rounding
    assert_alike([buffers], [statistics], 0.01)


@every_encoder
@pytest.mark.parametrize("kind", ["one point", "duplicates", "flat", "far away"])
def test_degenerate_clouds_train_finitely(variant, kind):
    points = {
        "one point": torch.zeros(4, 64, 3),
        "duplicates": clouds(4, 2).repeat(1, 32, 1),
        "flat": clouds() * torch.tensor([1, 0, 1]),
        "far away": clouds() + 1000,
    }[kind]
    assert all(values.isfinite().all() for values in train_once(build(tiny(variant)), points))


def test_pooling_follows_what_is_trained():
    auto, chosen = tiny({"name": "transformer"}), tiny({"name": "transformer"}, pooling="mean")
    assert auto.trained_through(pooled=True).pooling == "class"
    assert auto.trained_through(pooled=False).pooling == "mean"
    assert chosen.trained_through(pooled=True).pooling == "mean"
    assert "class_token" in build(auto).state_dict()
    assert "class_token" not in build(chosen).state_dict()


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"name": "transformer", "heads": 5}, "encoder.heads=5 must divide"),
        ({"name": "pointmlp", "anchors": 64}, "encoder.anchors=64 must be at least"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(choice, message):
    with pytest.raises(BadInput, match=message):
        ENCODERS.resolve(choice)


@pytest.mark.parametrize("precision", ["none", "ieee", "tf32"])
def test_features_respect_the_callers_matmul_precision(request, precision):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", "none"))
    matmul.fp32_precision = precision
    encoder, during = ENCODERS.resolve({"name": "pointnet", "preset": "tiny"}).build(), []
    encoder.register_forward_hook(lambda *_: during.append(matmul.fp32_precision))
    assert pooled_features(encoder, torch.rand(2, 16, 3)).isfinite().all()
    assert during == ["ieee" if precision == "ieee" else "tf32"]
    assert matmul.fp32_precision == precision

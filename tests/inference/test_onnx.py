import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from plugin_files import NET, PluginFiles

import ssl3d
from ssl3d.data.readers import Shape
from ssl3d.data.shapes.sampling import draw
from ssl3d.deployment.pipeline import Pipeline
from ssl3d.encoders import ENCODERS, build_encoder
from ssl3d.features.preprocessing import Preprocessing
from ssl3d.geometry import farthest_points, normalise, take
from ssl3d.models import ModelCard, open_model, save_model
from ssl3d.models.networks import Classifier, PointLabeller

POINTS = 64


def clouds(count=5, points=POINTS):
    random = torch.Generator().manual_seed(1)
    stretch = 0.2 + torch.rand(count, 1, 3, generator=random)
    return normalise(torch.randn(count, points, 3, generator=random) * stretch)[0]


def rods(points):
    """Along X and Y in turn, in other units and away from the origin."""
    sides = np.array([[1, 0.1, 0.1], [0.1, 1, 0.1]] * 3)[:, None]
    return (40 * np.random.default_rng(0).uniform(-1, 1, (6, points, 3)) * sides + 90).astype(np.float32)


def saved(folder, encoder, points=POINTS, head=None, up="y"):
    """An untrained model with the statistics of some clouds, so that its features tell clouds apart."""
    torch.manual_seed(0)
    settings = ENCODERS.resolve({"preset": "tiny", **encoder})
    encoder = build_encoder(settings)
    network = PointLabeller(encoder, 8, 3) if head and "decoder_width" in head else Classifier(encoder, 3)
    with torch.no_grad():
        for _ in range(20):
            network(clouds(8, POINTS).repeat(1, 1, 4)[..., : settings.channels.width])
    modules = dict(network.named_children()) if head else {"encoder": network.encoder}
    save_model(folder, ModelCard(settings, points, head or {}, up), modules)
    return folder


@pytest.fixture
def exported(cli, tmp_path):
    def export(model, *words):
        path = cli("export", model, "--format", "onnx", "--out", tmp_path / "out", *words)["path"]
        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]

        def run(points, **others):
            given = {name: np.asarray(x, np.float32) for name, x in {"points": points, **others}.items()}
            return dict(zip(names, session.run(None, given), strict=True))

        run.session, run.path = session, path
        return run

    return export


def assert_close(got, wanted, share=1e-4):
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert np.abs(got - wanted).max() < share * np.abs(wanted).max() < np.abs(got[::-1] - wanted).max() / 3


@pytest.mark.parametrize(
    "name", ["pointnet2", "dgcnn", "transformer", "pointmlp-elite", "surfelnet", "surfels"]
)
def test_each_family_gives_its_features_at_any_batch_size(exported, tmp_path, name, capfd):
    # A decoder on centres interpolates, and divides by distances of 0.
    head = {"kind": "colorizer", "decoder_width": 8} if name == "transformer" else None
    points = 150  # more than one block of queries
    model = saved(tmp_path / "model", {"name": name}, points, head)
    run, given = exported(model), clouds(5, points)
    wanted = ssl3d.load_encoder(model)(given).pooled.detach()
    assert_close(run(given)["features"], wanted)
    assert_close(np.concatenate([run(8 * cloud[None] + 3)["features"] for cloud in given]), wanted)
    assert np.isfinite(run(np.ones((1, points, 3)))["features"]).all()
    assert [(x.name, x.shape) for x in run.session.get_inputs()] == [("points", ["B", "N", 3])]
    assert capfd.readouterr().err == ""

    stored = onnx.load(run.path)
    assert {node.domain for node in stored.graph.node} == {""} and not stored.functions
    assert "Loop" in {node.op_type for node in stored.graph.node}
    assert b".py" not in b"".join(node.SerializeToString() for node in stored.graph.node)


def test_other_inputs_and_the_up_axis_are_prepared_as_in_packing(exported, tmp_path):
    model = saved(
        tmp_path / "model", {"name": "pointnet", "inputs": "xyz+rgb+normals+intensity+size"}, up="z"
    )
    random = np.random.default_rng(0)
    fields = {
        "points": rods(POINTS) * np.arange(1, 7)[:, None, None],
        "colors": random.integers(0, 256, (6, POINTS, 3), np.uint8),
        "normals": 3 * random.normal(size=(6, POINTS, 3)),
        "intensity": random.uniform(0, 900, (6, POINTS)),
    }
    packed = [
        draw(Shape(**{k: x[row] for k, x in fields.items()}), "z", 0, keep_order=True) for row in range(6)
    ]
    batch = {name: torch.from_numpy(np.stack([x[name] for x in packed])) for name in packed[0]}
    seen = Preprocessing.of(open_model(model).card).apply(batch, torch.device("cpu"))
    wanted = ssl3d.load_encoder(model)(seen).pooled.detach()
    assert_close(exported(model)(**fields)["features"], wanted, 5e-3)  # Packing rounds to 16 bits.


def test_a_model_for_any_orientation_has_the_features_of_embed_and_the_answers_of_predict(exported, tmp_path):
    head = {"kind": "classifier", "classes": list("abc"), "rotate": "any"}
    model = saved(tmp_path / "model", {"name": "pointnet-plain"}, head=head)
    run, given = exported(model), clouds().exp()
    answer = run(given)
    assert_close(answer["features"], Pipeline(open_model(model), "y")(given.roll(1, -1))["features"].detach())
    batch = {"points": normalise(given)[0]}
    seen = Preprocessing.for_features(open_model(model).card).apply(batch, torch.device("cpu"))
    assert_close(answer["features"], ssl3d.load_encoder(model)(seen).pooled.detach())
    wanted = [x.confidence for x in ssl3d.predict(model, given)]
    assert answer["probabilities"].max(1) == pytest.approx(wanted, abs=1e-5)
    assert np.isfinite(run(np.ones((1, POINTS, 3)))["features"]).all()


def test_a_classifier_gives_the_labels_of_predict(exported, models):
    run = exported(models.classifier, "--up", "z")
    classes = json.loads(run.session.get_modelmeta().custom_metadata_map["classes"])
    for points in (20, POINTS, 3000):
        given = rods(points)[..., [0, 2, 1]]
        answer, wanted = run(given), ssl3d.predict(models.classifier, given, up="z")
        assert [classes[label] for label in answer["label"]] == [x.label for x in wanted] == classes * 3
        if points <= POINTS:
            assert answer["probabilities"].max(1) == pytest.approx([x.confidence for x in wanted], abs=2e-3)


def test_a_segmenter_labels_every_point(exported, models):
    run = exported(models.segmenter)
    for points, agreement in ((POINTS, 0.99), (1000, 0.9)):
        answer, wanted = run(rods(points)), ssl3d.predict(models.segmenter, rods(points))
        assert answer["label"].tolist() == [0, 1] * 3 and answer["logits"].shape == (6, points, 4)
        assert (answer["parts"] == [x.shape.parts for x in wanted]).mean() > agreement


def test_a_colorizer_paints_every_point(models):
    painted = Pipeline(open_model(models.colorizer), "y")(torch.from_numpy(rods(POINTS)))["predicted_colors"]
    wanted = [x.shape.colors for x in ssl3d.predict(models.colorizer, rods(POINTS))]
    assert np.abs(painted.detach().numpy() - wanted).max() < 3


def test_a_protocol_of_fine_tuning_keeps_its_sampling_and_its_coordinates(tmp_path):
    head = {"kind": "classifier", "classes": list("abc"), "farthest_of": 100, "normalised": False}
    model = saved(tmp_path / "model", {"name": "transformer"}, head=head)
    pipeline, encoder, given = (
        Pipeline(open_model(model), "y"),
        ssl3d.load_encoder(model),
        2 * clouds(5, 100) + 1,
    )
    with torch.no_grad():
        assert_close(pipeline(given)["features"], encoder(take(given, farthest_points(given, POINTS))).pooled)
        assert_close(pipeline(given[:, :POINTS])["features"], encoder(given[:, :POINTS]).pooled)


@pytest.mark.parametrize(("name", "farthest_of"), [("transformer", None), ("pointnet2", 100)])
def test_predict_takes_a_ready_sample_as_the_export_does(tmp_path, name, farthest_of):
    """These networks' answers depend on the points' order."""
    head = {"kind": "classifier", "classes": list("abc"), "farthest_of": farthest_of}
    model, given = saved(tmp_path / "model", {"name": name}, head=head), clouds()
    for row, cloud in enumerate(given):
        np.save(tmp_path / f"{row}.npy", cloud.numpy())
    wanted = Pipeline(open_model(model), "y")(given)["probabilities"].amax(1).tolist()
    for shapes in (given, sorted(tmp_path.glob("*.npy"))):
        assert [x.confidence for x in ssl3d.predict(model, shapes)] == pytest.approx(wanted, abs=1e-5)
    shuffled = ssl3d.predict(model, given.flip(1))
    assert [x.confidence for x in shuffled] != pytest.approx(wanted, abs=1e-5)


def test_a_scan_is_sampled_from_end_to_end_without_repeats(models):
    pipeline = Pipeline(open_model(models.encoder), "y")
    for points in (POINTS + 1, 100 * POINTS):
        rows = pipeline._sample(torch.zeros(1, points, 3))[0]
        assert rows.diff().min() > 0 and rows.diff().max() < 2 * points / POINTS + 1
    assert len((rows % 100).unique()) > 30  # A fixed stride would take one column of a range image.


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    files = PluginFiles(tmp_path / "plugins", monkeypatch)
    yield files
    files.unload()


def test_a_plugin_is_traced_and_replaces_no_other_model(cli, exported, plugin, models, tmp_path):
    model = saved(tmp_path / "model", {"name": "net"})
    run = exported(model)
    assert_close(run(clouds())["features"], ssl3d.load_encoder(model)(clouds()).pooled.detach())
    (tmp_path / "out/README.md").unlink()
    words = "export", models.encoder, "--format", "onnx", "--out", tmp_path / "out"
    assert "holds other weights" in cli(*words, status=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("points + 0.1 * torch.compiler.is_compiling()", "differ from the original's"),
        ("points if points.sum() > 0 else -points", "cannot be traced"),
        ("points.reshape(len(points), -1, 3)", "cannot be traced"),
    ],
)
def test_a_wrong_export_is_refused_and_leaves_nothing(cli, plugin, tmp_path, line, message):
    plugin.edit(users_net=NET.replace("bend(points)", line))
    model, before = saved(tmp_path / "model", {"name": "net"}), set(tmp_path.rglob("*"))
    out = model if "len" in line else tmp_path / "out"
    assert message in cli("export", model, "--format", "onnx", "--out", out, status=1)
    assert set(tmp_path.rglob("*")) == before


def test_bad_requests_are_refused(cli, models, tmp_path, monkeypatch):
    words = "export", models.encoder, "--out", tmp_path / "out"
    assert "onnx alone" in cli(*words, "--up", "z", status=2)
    assert "Unknown up axis" in cli(*words, "--format", "onnx", "--up", "w", status=2)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "pip install 'ssl3d[onnx]'" in cli(*words, "--format", "onnx", status=2)
    assert not list(tmp_path.iterdir())

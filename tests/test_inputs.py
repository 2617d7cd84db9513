"""`inputs=` and `rotate=`, from a generator or a file to a score, a search and a prediction."""

import json
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import trimesh
from scipy.spatial.transform import Rotation
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

import ssl3d
from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.workspace import Workspace
from ssl3d.data import GENERATORS, RankSlice, describe, open_dataset, open_source
from ssl3d.encoders import ENCODERS, Channels, EncoderSettings, build_encoder
from ssl3d.features.shapes import Shapes
from ssl3d.geometry import Patches, nearest_neighbours, take
from ssl3d.models import open_model
from ssl3d.models.official import encoder_keys
from ssl3d.pretexts import augment, resolve_pretext
from ssl3d.training import RunSettings, plan_run

ALL = "xyz+rgb+normals+intensity+size"
FAMILIES = ["pointnet", "pointnet2", "dgcnn", "transformer", "pointmlp"]
TINY = ["encoder=pointnet-plain", "encoder.preset=tiny", "points=64"]
BRIEF = ["train.steps=2", "train.batch_size=4"]


def balls(count=4, points=64):
    """A raw batch of unit spheres, whose normals are their points."""
    random = torch.Generator().manual_seed(0)
    cloud = F.normalize(torch.randn(count, points, 3, generator=random), dim=-1)
    return {
        "points": cloud,
        "normals": cloud.clone(),
        "colors": torch.randint(256, cloud.shape, generator=random).byte(),
        "intensity": 4000 * torch.rand(count, points, generator=random),
        "scale": 1 + torch.arange(count).double(),
    }


def pretext_with(inputs, encoder, pretext, **values):
    tiny = {"encoder": {"name": encoder, "preset": "tiny"}, "points": 64, "dataset": "any", "inputs": inputs}
    return RunSettings.read(tiny | {"pretext": {"name": pretext, "preset": "tiny", **values}}).build()


def test_spellings_of_one_choice_share_an_id_and_others_do_not(workspace):
    def run_id(pretext="byol", **values):
        values = {"encoder": "dgcnn", "pretext": pretext, "dataset": "composite-100", **values}
        return plan_run(workspace, values).id

    assert run_id() == run_id(inputs="xyz") != run_id(inputs="xyz+size+rgb") == run_id(inputs="rgb+xyz+size")
    turned = [run_id(**{"pretext.rotate": rotate}) for rotate in (True, "up", "false", "none", "any")]
    assert run_id() == turned[0] == turned[1] != turned[2] == turned[3] != turned[4] != turned[0]
    assert (
        run_id("mae")
        == run_id("mae", **{"pretext.rotate": False})
        != run_id("mae", **{"pretext.rotate": "any"})
    )
    for inputs, message in {
        "rgb": r"inputs=xyz\+rgb",
        "xyz+normal": "'normals'",
        "xyz+intensity": "no intensity",
    }.items():
        with pytest.raises(BadInput, match=message):
            run_id(inputs=inputs)


def test_an_encoder_that_knows_only_xyz_gets_the_size_and_refuses_the_rest():
    class Plain(EncoderSettings):
        def build(self):
            return ENCODERS.resolve({"name": "pointnet-plain", "preset": "tiny"}).build()

    encoder = build_encoder(Plain.parse({"name": "plain", "inputs": "xyz+size"})).eval()
    assert encoder(encoder.channels.join(balls())).pooled.shape == (4, encoder.pooled_width)
    with pytest.raises(BadInput, match="takes only xyz and size"):
        Plain.parse({"name": "plain", "inputs": "xyz+rgb"})


@pytest.mark.parametrize("name", [*FAMILIES, "surfels"])
@torch.no_grad()
def test_features_follow_exactly_the_chosen_inputs(name):
    words = {"rgb": "colors", "normals": "normals", "intensity": "intensity", "size": "scale"}
    batch = balls(2)
    for chosen in (*combinations(words, 1), ("rgb", "intensity"), tuple(words)):
        torch.manual_seed(0)
        settings = ENCODERS.resolve({"name": name, "preset": "tiny", "inputs": "+".join(["xyz", *chosen])})
        encoder = build_encoder(settings).eval()
        usual = encoder(encoder.channels.join(batch)).pooled
        for word, field in words.items():
            changed = encoder(encoder.channels.join(batch | {field: batch[field].flip(0)})).pooled
            assert torch.equal(changed, usual) == (word not in chosen)
    with pytest.raises(BadInput, match=r"\(B, N, 11\)"):
        encoder(batch["points"])


@pytest.mark.parametrize(
    ("encoder", "pretext", "values"),
    [
        ("pointnet", "colorize", {}),
        ("pointnet2", "jepa", {"masking": "block"}),
        ("dgcnn", "simsiam", {"mask": "dropout", "crop": 0.8, "region_weight": 1, "regions": 4}),
        ("transformer", "byol", {"mask": "token"}),
        ("transformer", "mae", {}),
        ("pointmlp", "swav", {}),
    ],
)
def test_a_step_with_all_inputs_has_fixed_shapes_and_never_asks_the_host(encoder, pretext, values):
    objective, batch = pretext_with(ALL, encoder, pretext, rotate="any", **values), balls()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = objective.prepare({name: mode.from_tensor(rows) for name, rows in batch.items()})
    views = objective.prepare(batch)
    assert tree_map_only(torch.Tensor, torch.Tensor.size, fake) == tree_map_only(
        torch.Tensor, torch.Tensor.size, views
    )
    with torch.autocast("cpu", torch.bfloat16):
        objective(views)["loss"].backward()
    assert all(p.grad.isfinite().all() for p in objective.parameters() if p.requires_grad)
    assert all(part.shape[-1] == 3 for column in objective.illustrate(batch).values() for part in column)


def test_a_pretext_never_sees_what_it_must_predict():
    def views(objective, **changes):
        torch.manual_seed(0)
        return objective.prepare(balls() | changes)

    colorize, other = pretext_with(ALL, "pointnet", "colorize"), 255 - balls()["colors"]
    (clouds, target), (same_clouds, other_target) = views(colorize), views(colorize, colors=other)
    assert torch.equal(clouds, same_clouds) and not torch.equal(target, other_target)

    simclr = pretext_with(ALL, "pointnet", "simclr")
    seen = [
        views(simclr, **x).views[0].seen for x in ({}, {"scale": 7 * balls()["scale"]}, {"colors": other})
    ]
    assert torch.equal(seen[0], seen[1]) and not torch.equal(seen[0], seen[2])
    first, second = (view.seen[..., 3:6].mean(1) for view in views(simclr, colors=0 * other).views)
    assert (first - second).abs().max() > 0.1

    mae = pretext_with(ALL, "dgcnn", "mae").eval()
    split = views(mae)
    scrambled = torch.cat([split.hidden.points[..., :3], torch.randn_like(split.hidden.points[..., 3:])], -1)
    assert mae(split)["loss"] == mae(split._replace(hidden=Patches(split.hidden.centres, scrambled)))["loss"]


def test_views_keep_normals_on_the_surface_and_leave_the_size():
    channels, batch = Channels.of("xyz+normals+size"), balls()
    tangents = torch.linalg.cross(batch["normals"], torch.randn_like(batch["normals"]))
    clouds = torch.cat(
        [channels.join(batch), channels.join(batch | {"points": batch["points"] + tangents})], 1
    )
    views = augment.rotate(augment.scale(clouds, channels=channels), "any", channels=channels)
    here, beside = augment.shift(views, channels=channels).chunk(2, 1)
    assert torch.linalg.vecdot((beside - here)[..., :3], here[..., 3:6]).abs().max() < 1e-4
    assert torch.allclose(here[..., 3:6].norm(dim=-1), torch.ones(()), atol=1e-5)
    assert torch.equal(views[..., 6], clouds[..., 6])


def test_any_orientation_is_equally_likely_and_up_keeps_the_height():
    torch.manual_seed(0)
    frames = torch.eye(3).expand(20_000, 3, 3)
    turned = augment.rotate(frames, "any")
    assert torch.allclose(turned.det(), torch.ones(()), atol=1e-4)
    assert turned.mean(0).abs().max() < 0.02 and (turned.square().mean(0) - 1 / 3).abs().max() < 0.02
    assert torch.equal(augment.rotate(frames, "up")[..., 1], frames[..., 1])
    assert resolve_pretext({"name": "mae", "rotate": "any"}).rotate == "any"


@pytest.mark.parametrize("settings", [{"name": "composite"}, {"name": "simpleshape", "noise": False}])
def test_generated_normals_are_at_right_angles_to_the_surface(settings):
    generator = GENERATORS.resolve(settings | {"points": 4096})
    shapes = generator.batch(16, torch.Generator().manual_seed(0), {"points", "normals"})
    points, normals = shapes["points"].float(), shapes["normals"].float()
    steps = take(points, nearest_neighbours(points, points, 2)[..., 1]) - points
    assert torch.linalg.vecdot(F.normalize(steps, dim=-1), normals).abs().median(1).values.max() < 0.15
    assert ((normals.norm(dim=-1) - 1).abs() < 0.01).float().mean() > 0.999
    assert torch.equal(shapes["points"], generator.batch(16, torch.Generator().manual_seed(0))["points"])


def test_a_lone_parts_normals_point_outwards():
    generator = GENERATORS.resolve(
        {"name": "composite", "max_parts": 1, "curves": False, "bend": False, "open_ends": False}
    )
    shapes = generator.batch(32, torch.Generator().manual_seed(0), {"points", "normals"})
    assert (torch.linalg.vecdot(shapes["points"].float(), shapes["normals"].float()).mean(1) > 0).all()


def test_released_shards_give_normals_unless_they_cannot_be_drawn_again(tmp_path, monkeypatch):
    workspace = Workspace.at(shutil.copytree(Path(__file__).parent / "released" / "0.1.0", tmp_path / "old"))
    assert "normals" not in describe(workspace, "packed").fields
    source = open_source(workspace, "generated+simpleshape-endless")
    stream = source.batches(RankSlice(0, 4), {"points", "normals"})
    assert next(stream)[0]["normals"].shape == (4, 64, 3)
    stream.close()
    monkeypatch.setattr("ssl3d.data.generated.derive_seed", lambda *_: 1)
    with pytest.raises(Damaged, match="generate it again"):
        open_dataset(workspace, "generated").read("train", ["normals"])


def test_a_shape_is_turned_alike_in_every_subset(workspace):
    upright = Shapes.of(open_dataset(workspace, "composite-20"), ["train"])
    shapes = Shapes(**vars(upright) | {"rotate": "any"})
    fields = {"points", "normals"}
    before, after, some = (x.read(fields, 64) for x in (upright, shapes, shapes.pick(np.array([3, 17]))))
    assert torch.equal(some["points"], after["points"][[3, 17]])
    assert (before["points"] - after["points"]).abs().amax((1, 2)).min() > 0.05
    products = [torch.linalg.vecdot(x["points"].float(), x["normals"].float()) for x in (before, after)]
    assert torch.allclose(*products, atol=0.005)


def wedge(random, size):
    """A lopsided cloud (300, 3) with Z up."""
    return size * random.dirichlet([1, 1, 1, 1], 300)[:, :3] * [1, 0.5, 0.2]


def write_scan(path, points, grey=100):
    path.parent.mkdir(parents=True, exist_ok=True)
    upper = points[:, 0] > np.median(points[:, 0])
    others = np.tile([grey, 20, 20, 0, 0, 1, 900], (len(points), 1))
    header = "x y z red green blue nx ny nz intensity label"
    np.savetxt(path, np.column_stack([points, others, upper]), "%.9g", header=header, comments="")
    return path


@pytest.fixture
def scans(tmp_path, cli):
    """A packed folder whose two classes differ in size alone."""
    random = np.random.default_rng(0)
    for split, count in (("train", 8), ("test", 4)):
        for size in (6, 12):
            for number in range(count):
                write_scan(tmp_path / "scans" / split / f"m{size}" / f"{number}.txt", wedge(random, size))
    cli("data", "pack", tmp_path / "scans", "--name", "scans", "--up", "z")
    return tmp_path / "scans"


def test_sizes_are_told_apart_in_any_pose_by_an_exported_model(cli, scans, tmp_path, workspace):
    run = cli("pretrain", *TINY, "pretext=none", "inputs=xyz+size")["id"]
    budget = "train.steps=40", "train.batch_size=8", "train.lr=0.005", "votes=0"
    tuned = cli("evaluate", run, "task=finetune", "dataset=scans", "rotate=any", *budget)
    assert "rotate_any" in tuned["name"] and tuned["metrics"]["accuracy"] == 1
    model = cli("export", tuned["id"], "--out", tmp_path / "model")["path"]
    assert (open_model(model).card.encoder.inputs, open_model(model).card.up) == ("xyz+size", "z")

    random = np.random.default_rng(1)
    cloud = wedge(random, 6)
    posed = Rotation.random(rng=random).apply(cloud) + np.array([4e5, -3e3, 70])
    assert [x.label for x in ssl3d.predict(model, [posed, 2 * posed])] == ["m6", "m12"]
    upright, turned, larger = ssl3d.embed(model, [cloud, posed, 2 * cloud]).features
    assert np.linalg.norm(turned - upright) < 0.1 * np.linalg.norm(larger - upright)
    for within in ("scans", scans):
        for size in (6, 12):
            matches = ssl3d.search(model, posed * size / 6, within, top=3, workspace=workspace)
            assert all(f"m{size}/" in match.name for match in matches)
    sampled = ssl3d.embed(model, posed, per_point=True).points[0]
    assert np.linalg.norm(sampled[:, None] - posed, axis=-1).min(1).max() < 0.01


def test_all_inputs_pass_through_every_task_and_command(cli, scans, tmp_path, workspace):
    run = cli(
        "pretrain", *TINY, "pretext=colorize", "pretext.preset=tiny", "dataset=scans", f"inputs={ALL}", *BRIEF
    )["id"]
    scores = [
        cli("evaluate", run, "task=retrieval", "dataset=scans", f"test_rotate={x}") for x in ("none", "any")
    ]
    assert [score["name"] for score in scores] == ["scans/retrieval", "scans/retrieval-test_rotate_any"]
    assert scores[0]["baselines"]["surfels"] != scores[1]["baselines"]["surfels"]
    cli("evaluate", run, "task=fewshot", "dataset=scans", "ways=2", "shots=2", "queries=2", "folds=1", *BRIEF)
    segmenter = cli("evaluate", run, "task=partseg", "dataset=scans", "multitask=true", "rotate=up", *BRIEF)[
        "id"
    ]
    assert "no intensity" in cli("evaluate", run, "task=probe", "dataset=composite-20", status=2)

    cloud = wedge(np.random.default_rng(1), 6)
    dark, light = (write_scan(tmp_path / "new" / f"{grey}.txt", cloud, grey) for grey in (0, 250))
    assert "no intensity" in cli("search", run, dark, "--in", "composite-20", status=2)
    assert cli("predict", segmenter, dark, "--out", tmp_path / "labelled")["predictions"]
    features, colors = {}, {}
    for file in (dark, light):
        features[file] = ssl3d.embed(run, file, workspace=workspace).features
        colors[file] = ssl3d.predict(run, file, workspace=workspace)[0].shape.colors
    assert np.array_equal(colors[dark], colors[light]) and not np.allclose(features[dark], features[light])
    table = np.loadtxt(dark, skiprows=1)[:, :10]
    assert np.array_equal(ssl3d.embed(run, table, up="z", workspace=workspace).features, features[dark])
    assert not np.allclose(ssl3d.embed(run, table, up="y", workspace=workspace).features, features[dark])
    with pytest.raises(BadInput, match=r"\(N, 10\) of xyz\+rgb\+normals\+intensity"):
        ssl3d.embed(run, cloud, workspace=workspace)

    # 0.1.0 stored no up axis with an encoder, but the run's dataset still has it.
    card = open_model(run, workspace).folder / "model.json"
    card.write_text(json.dumps({key: x for key, x in json.loads(card.read_text()).items() if key != "up"}))
    assert open_model(run, workspace).card.up == "z"

    trimesh.creation.box().export(tmp_path / "new" / "bare.stl")
    words = "embed", run, tmp_path / "new", "--out", tmp_path / "features.npz"
    assert "bare.stl: it has no rgb or intensity" in cli(*words, status=2)
    assert cli(*words, "--skip-bad")["shapes"] == 2


def test_a_checkpoint_with_normals_is_imported_with_its_inputs(cli, tmp_path):
    network = (
        ENCODERS.resolve({"name": "pointnet2", "preset": "tiny", "inputs": "xyz+normals"}).build().eval()
    )
    state = network.state_dict()
    torch.save({theirs: state[ours] for theirs, ours in encoder_keys(network).items()}, tmp_path / "net.pth")
    words = (
        "import",
        tmp_path / "net.pth",
        "encoder=pointnet2",
        "encoder.preset=tiny",
        "--out",
        tmp_path / "model",
    )
    assert "inputs" in cli(*words, status=2)
    model = open_model(cli(*words, "inputs=xyz+normals+size", "up=z")["path"])
    encoder, batch = model.encoder(), balls()
    theirs = network(network.channels.join(batch)).pooled
    assert torch.equal(encoder(encoder.channels.join(batch)).pooled[:, : theirs.shape[1]], theirs)
    assert model.card.up == "z"

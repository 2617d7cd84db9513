import numpy as np
import pytest

from ssl3d.runs.shape_scores import FILE, ShapeFile

BRIEF = {"pretext": "mae", "pretext.preset": "tiny", "train.steps": 1, "train.batch_size": 2}
SHAPENET = {"distribution": "ShapeNet55"}
PARTS = {"distribution": "ShapeNetPart (text with normals)"}


@pytest.fixture
def seen(workspace, score, make_run):
    """The names of the test shapes that a run on `pretraining` has seen."""
    from ssl3d.data import open_dataset

    def seen(pretraining, dataset, task="probe", **values):
        result = score(task, dataset, of=make_run(BRIEF | {"dataset": pretraining}), floor=False, **values)
        mask = ShapeFile.read(result["folder"].path / FILE).seen
        if mask is None:
            return result["notes"]
        assert result["seen_shapes"] == mask.sum()
        return {
            name for name, x in zip(open_dataset(workspace, dataset).names("test"), mask, strict=True) if x
        }

    return seen


def renamed(pattern):
    return lambda split, cloud: cloud | {"name": pattern.format(cloud["name"].removeprefix(split))}


def test_shapenets_models_are_found_by_their_ids_in_any_sampling(make_dataset, seen):
    make_dataset("parts", alter=renamed("m-{}"), origin=PARTS)
    make_dataset("shapenet", {"train": (2, 1), "test": (9,)}, alter=renamed("03001627-m-{}"), origin=SHAPENET)
    assert seen("shapenet", "parts") == {"m-0", "m-1", "m-2"}
    assert seen("simpleshape-100+shapenet", "parts", "partseg", train={"steps": 1}) == {"m-0", "m-1", "m-2"}


def test_users_file_names_and_a_common_frame_are_no_evidence(make_dataset, seen):
    make_dataset("mine", alter=renamed("{}.ply"))
    make_dataset("yours", {"train": (9,)}, alter=renamed("{}.ply"))
    assert seen("yours", "mine") == set()


def test_models_without_ids_are_not_taken_for_unseen(make_dataset, seen):
    make_dataset("parts", alter=renamed("ply_data0/{}"), origin={"distribution": "ShapeNetPart (HDF5)"})
    make_dataset("shapenet", {"train": (2, 1)}, alter=renamed("03001627-m{}"), origin=SHAPENET)
    assert "do not name" in seen("shapenet", "parts")[0]


@pytest.mark.parametrize(
    ("units", "options"), [(1, ["--points", 64]), (1024, []), (1, ["--seed", 1]), (1, ["--up", "z"])]
)
def test_copies_are_found_however_they_were_packed(cli, seen, tmp_path, units, options):
    clouds = np.random.default_rng(0).normal(size=(14, 80, 3))
    for index, cloud in enumerate(clouds[:12]):
        path = tmp_path / "labelled" / ("train", "test")[index < 6] / "ab"[index % 2] / f"{index}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, cloud)
    (tmp_path / "all").mkdir()
    for index in (0, 3, 8, 12, 13):
        np.save(tmp_path / "all" / f"copy{99 - index}.npy", clouds[index] * units)
    cli("data", "pack", tmp_path / "labelled", "--name", "labelled")
    cli("data", "pack", tmp_path / "all", "--name", "all", "--test-fraction", 0, *options)
    assert seen("all", "labelled") == {"test/a/0.npy", "test/b/3.npy"}


def test_a_generated_test_split_is_never_seen_but_validation_shapes_are(score, make_run):
    run = make_run(BRIEF | {"dataset": "simpleshape-100"})
    test, validation = (
        score("probe", "simpleshape-200", of=run, split=split, floor=False)
        for split in ("test", "validation")
    )
    assert test["seen_shapes"] == 0 < validation["seen_shapes"] < validation["test_shapes"]

"""Each known distribution, on files written to its documented layout and on real samples."""

import json
import os
import pickle

import h5py
import numpy as np
import pytest
from plyfile import PlyData, PlyElement

from ssl3d.data.info import DISTRIBUTIONS, GEOMETRY

CLOUDS = np.random.default_rng(0).uniform(-1, 1, (8, 64, 6)).astype(np.float32)
XYZ = CLOUDS[..., :3]


@pytest.fixture
def download(tmp_path):
    """Maps a relative path to a path in the download, whose folder it makes."""

    def place(name=""):
        (tmp_path / "download" / name).parent.mkdir(parents=True, exist_ok=True)
        return tmp_path / "download" / name

    return place


@pytest.fixture
def pack(cli, download):
    def pack(name, *words, source=None):
        answer = cli("data", "pack", source or download(), "--name", name, *words)
        assert name not in DISTRIBUTIONS or set(answer["fields"]) | {"normals"} == GEOMETRY | DISTRIBUTIONS[
            name
        ] | {"normals"}
        return answer

    return pack


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_ply(path, **columns):
    vertices = np.rec.fromarrays(list(columns.values()), names=list(columns))
    PlyData([PlyElement.describe(vertices, "vertex")]).write(path)


def write_part_lists(download, **splits):
    for split in ("train", "val", "test"):
        models = [f"shape_data/{model}" for model in splits.get(split, [])]
        download(f"train_test_split/shuffled_{split}_file_list.json").write_text(json.dumps(models))


def in_order(cloud, points):
    return np.allclose(cloud["original"], points, atol=2e-3)


def in_any_order(cloud, points):
    return np.allclose(np.sort(cloud["original"], 0), np.sort(points, 0), atol=2e-3)


def test_modelnet40_hdf5(pack, cli, download, stored):
    write_hdf5(download("inner/ply_data_train0.h5"), data=XYZ[:3], label=np.uint8([[0], [39], [8]]))
    write_hdf5(download("inner/ply_data_test0.h5"), data=XYZ[3:4], label=np.uint8([[23]]))
    download("inner/ply_data_test_0_id2file.json").write_text('["night_stand/night_stand_0201.ply"]')
    answer = pack("modelnet40")
    assert (answer["recognised"], answer["splits"]) == ("ModelNet40 (HDF5)", {"train": 3, "test": 1})
    assert "not comparable" in str(answer["notes"])
    assert stored("modelnet40", "train")["ply_data_train0/1"]["class"] == "xbox"
    assert in_order(stored("modelnet40", "test")["night_stand_0201"], XYZ[3])

    download("inner/train_files.txt").write_text("data/x/ply_data_train0.h5\r\ndata/x/ply_data_train1.h5\r\n")
    assert "ply_data_train1.h5: it is missing" in cli("data", "pack", download(), "--name", "m", status=2)
    assert "does not hold shapenet55" in cli("data", "pack", download(), "--name", "shapenet55", status=2)


def test_modelnet40_text_and_its_cache(pack, download, stored):
    for row, (split, model) in enumerate({"train": "night_stand_0001", "test": "bed_0516"}.items()):
        np.savetxt(download(f"{model[:-5]}/{model}.txt"), CLOUDS[row], delimiter=",")
        download(f"modelnet40_{split}.txt").write_text(model + "\n")
        download(f"modelnet10_{split}.txt").write_text(model + "\n")
    assert pack("modelnet40")["recognised"] == "ModelNet40 (resampled text)"
    assert pack("modelnet10")["recognised"] == "ModelNet10 (resampled text)"
    cloud = stored("modelnet40", "train")["night_stand_0001"]
    assert cloud["label"] == 23
    assert in_order(cloud, XYZ[0])

    for split in ("train", "test"):
        cache = pickle.dumps([[CLOUDS[5]], [np.int32([7])]], protocol=2).replace(
            b"numpy._core", b"numpy.core"
        )
        download(f"modelnet40_{split}_8192pts_fps.dat").write_bytes(cache)
    assert pack("cached")["recognised"] == "ModelNet40 (Point-BERT cache)"
    [cloud] = stored("cached", "test").values()
    assert cloud["class"] == "car"
    assert in_order(cloud, XYZ[5])


def test_modelnet40_meshes_are_z_up(pack, download, stored):
    for name in ("door/train/door_0001.off", "xbox/test/xbox_0104.off"):
        download(name).write_text("OFF3 1 0\n0 0 0\n1 0 0\n0 0 9\n3 0 1 2\n")
    assert pack("modelnet40")["splits"] == {"train": 1, "test": 1}
    cloud = stored("modelnet40", "test")["xbox_0104"]
    assert cloud["label"] == 39
    assert cloud["original"].max(0) == pytest.approx([1, 9, 0], abs=0.3)

    download("door/train/mine.off").write_text("OFF3 1 0\n0 0 0\n2 0 0\n0 0 9\n3 0 1 2\n")
    assert pack("own")["splits"] == {"train": 2, "test": 1}


def test_fewshot_folds(pack, download, stored):
    episode = {"train": [(CLOUDS[0], 0, np.int32(8)), (CLOUDS[1], 4, 39)], "test": [(CLOUDS[2], 4, 39)]}
    for name in ("5way_10shot/3.pkl", "10way20shot/0.pkl"):
        download(f"ModelNetFewshot/{name}").write_bytes(pickle.dumps(episode))
    splits = {"5w10s-3-train": 2, "5w10s-3-test": 1, "10w20s-0-train": 2, "10w20s-0-test": 1}
    assert pack("modelnet40-fewshot")["splits"] == splits
    cloud = stored("modelnet40-fewshot", "5w10s-3-test")["xbox/0"]
    assert cloud["label"] == 4
    assert in_order(cloud, XYZ[2])


def test_a_pickle_cannot_run_code(cli, download, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    download("5way_10shot/0.pkl").write_bytes(pickle.dumps(MakesAFolder()))
    assert "only NumPy arrays" in cli("data", "pack", download(), "--name", "folds", status=2)
    assert not (tmp_path / "made").exists()


def test_scanobjectnn_variants_are_chosen_by_name(pack, cli, download, stored):
    variants = {
        "bg": "main_split/{}_objectdataset.h5",
        "only": "main_split_nobg/{}_objectdataset.h5",
        "hardest": "main_split/{}_objectdataset_augmentedrot_scale75.h5",
    }
    decoys = ["split1/{}_objectdataset.h5", "main_split_nobg/{}_objectdataset_augmentedrot_scale75.h5"]
    for row, pattern in enumerate([*variants.values(), *decoys]):
        for split in ("training", "test"):
            write_hdf5(download("h5_files/" + pattern.format(split)), data=XYZ[[row]] + 3, label=[10])
    message = cli("data", "pack", download(), "--name", "scans", status=2)
    assert pack("scans", "--layout", "scanobjectnn-only")["recognised"] == "ScanObjectNN OBJ_ONLY"
    for row, variant in enumerate(variants):
        assert f"--name scanobjectnn-{variant} " in message
        pack(f"scanobjectnn-{variant}")
        [cloud] = stored(f"scanobjectnn-{variant}", "test").values()
        assert cloud["class"] == "bed"
        assert in_any_order(cloud, XYZ[row] + 3)


def test_shapenet55(pack, download, stored):
    names = ["02691156-aa.npy", "04554684-b-2.npy", "04554684-.npy"]
    for name, points in zip(names, XYZ, strict=False):
        np.save(download(f"shapenet_pc/{name}"), points)
    assert "official split" in str(pack("unlisted")["notes"])
    for folder, order in (("ShapeNet-34", names[::-1]), ("ShapeNet-55", names)):
        download(f"{folder}/train.txt").write_text("\n".join(order[:2]))
        download(f"{folder}/test.txt").write_text(order[2])
    assert len(pack("shapenet55")["classes"]) == 55
    train = stored("shapenet55", "train")
    assert {name: cloud["class"] for name, cloud in train.items()} == {
        "02691156-aa": "airplane",
        "04554684-b-2": "washer",
    }
    assert in_any_order(train["04554684-b-2"], XYZ[1])


@pytest.mark.parametrize("form", ["hdf5", "normals", "pts"])
def test_shapenetpart(pack, download, stored, form):
    for row, split in enumerate(("train", "val", "test")):
        parts = 47 + 2 * (XYZ[row, :, 1] > 0)
        if form == "hdf5":
            write_hdf5(download(f"ply_data_{split}0.h5"), data=XYZ[[row]], label=[[15]], pid=[parts])
        elif form == "normals":
            np.savetxt(download(f"04379243/{split}.txt"), np.column_stack([CLOUDS[row], parts]))
        else:
            np.savetxt(download(f"04379243/points/{split}.pts"), XYZ[row])
            np.savetxt(download(f"04379243/points_label/{split}.seg"), parts - 46, "%d")
    if form != "hdf5":
        write_part_lists(download, train=["04379243/train"], val=["04379243/val"], test=["04379243/test"])
    answer = pack("shapenetpart")
    assert answer["splits"] == {"train": 1, "val": 1, "test": 1}
    assert (answer["class_parts"][4], answer["class_parts"][15]) == ([12, 13, 14, 15], [47, 48, 49])
    [cloud] = stored("shapenetpart", "val").values()
    assert cloud["class"] == "table"
    assert in_any_order(cloud, XYZ[1])
    assert np.array_equal(cloud["parts"], 47 + 2 * (cloud["original"][:, 1] > 0))


def test_a_model_in_two_official_lists_is_in_both_splits(pack, download, stored):
    for row, model in enumerate("abc"):
        np.savetxt(
            download(f"04379243/{model}.txt"), np.column_stack([CLOUDS[row], 47 + (XYZ[row, :, 1] > 0)])
        )
    a, b, c = (f"04379243/{model}" for model in "abc")
    write_part_lists(download, train=[a, b, b], val=[b], test=[a, c])
    assert pack("shapenetpart")["splits"] == {"train": 2, "val": 1, "test": 2}
    assert set(stored("shapenetpart", "train")) & set(stored("shapenetpart", "test")) == {"a"}


def test_parts_of_another_category_are_refused(cli, download):
    write_hdf5(download("ply_data_train0.h5"), data=XYZ[:1], label=[[15]], pid=np.zeros((1, 64), int))
    assert "must be 47 to 49" in cli("data", "pack", download(), "--name", "parts", status=2)


def test_densepoint_takes_the_official_split_by_model(pack, download, stored):
    for model, (x, y, z, nx, ny, nz) in zip("ab", CLOUDS.transpose(0, 2, 1), strict=False):
        paint = dict.fromkeys(("red", "green", "blue"), np.full(64, 200, np.uint8))
        path = download(f"Chair/ply_files/{model}.ply")
        write_ply(path, x=x, y=y, z=z, **paint, nx=nx, ny=ny, nz=nz, label=np.full(64, 13, np.int32))
    write_part_lists(download, train=["03001627/b"], val=["03001627/a", "03001627/absent"])
    assert pack("densepoint")["splits"] == {"train": 1, "val": 1}
    cloud = stored("densepoint", "val")["a"]
    assert (cloud["class"], set(cloud["parts"]), set(cloud["colors"].flat)) == ("chair", {13}, {200})


def test_scannet_is_cut_into_cubes_of_furniture(pack, cli, download, stored):
    random = np.random.default_rng(0)
    # Two pieces of furniture, each inside a cube; a sparse third; and a floor.
    pieces = [(60, [0, 0, 0], 5), (60, [2.5, 0, 0], 7), (9, [0, 2.5, 0], 5), (200, [0, 0, 0], 2)]
    labels = np.concatenate([np.full(count, label, np.uint16) for count, _, label in pieces])
    for scan in ("scene0000_00", "scene0000_01", "scene0001_00", "scene0001_01"):
        points = np.concatenate([random.random((count, 3)) * [1, 0.5, 1.5] + at for count, at, _ in pieces])
        axes = dict(zip("xyz", points.T, strict=True))
        for suffix, shade, extra in (("", labels, {}), (".labels", 0 * labels, {"label": labels})):
            paint = dict.fromkeys(("red", "green", "blue"), shade.astype(np.uint8))
            write_ply(download(f"scans/{scan}/{scan}_vh_clean_2{suffix}.ply"), **axes, **paint, **extra)
    assert "--points" in cli("data", "pack", download(), "--name", "scannet", status=2)
    assert pack("scannet", "--points", 50)["splits"] == {"train": 4, "test": 4}
    test = stored("scannet", "test")
    assert len({name[:9] for name in test}) == 1
    assert {tuple(np.unique(cloud["colors"])) for cloud in test.values()} == {(5,), (7,)}
    assert all(np.ptp(cloud["original"], axis=0).argmax() == 1 for cloud in test.values())

    download("scannetv2_train.txt").write_text("scene0000_00\nscene0000_01\nscene0001_00\n")
    download("scannetv2_val.txt").write_text("scene0001_01\n")
    assert pack("scannet", "--points", 50, "--replace")["splits"] == {"train": 6, "val": 2}


def test_published_clouds_keep_their_strays_and_their_zeros(pack, download, stored):
    points = np.concatenate([XYZ[0], [[0, 0, 0], [0, 0, 0], [40, 0, 0]]])
    np.save(download("shapenet_pc/02691156-aa.npy"), points)
    pack("shapenet55")
    assert np.allclose(
        np.sort(stored("shapenet55", "train")["02691156-aa"]["original"], 0), np.sort(points, 0), atol=0.03
    )


def test_published_simpleshape_files(pack, download):
    for row, split in enumerate(("train", "train", "test")):
        np.savetxt(download(f"{split}/points{row}.txt"), XYZ[row])
        download(f"{split}/points{row}_sym.txt").write_text("1\n0 0 0 1 0 0\n")
    answer = pack("published")
    assert (answer["recognised"], answer["splits"]) == ("SimpleShape files", {"train": 2, "test": 1})


def test_own_files_beside_a_distribution_are_not_left_out_silently(cli, download):
    write_hdf5(download("modelnet/ply_data_train0.h5"), data=XYZ[:1], label=[[0]])
    np.save(download("mine/a.npy"), XYZ[1])
    assert "--layout files" in cli("data", "pack", download(), "--name", "all", status=2)


@pytest.mark.parametrize(
    ("folder", "recognised", "splits"),
    [
        ("modelnet40", "ModelNet40 (HDF5)", {"train": 5935, "test": 1234}),
        ("shapenetpart", "ShapeNetPart (HDF5)", {"train": 109, "test": 35}),
        ("colored", "DensePoint", {"train": 4}),
        ("scenes", "ScanNet", {"train": 13, "test": 3}),
        ("formats", "a folder of shapes", {"train": 20, "test": 7}),
        ("layouts/ModelNet40", "ModelNet40 (OFF meshes)", {"train": 3}),
        ("layouts/ModelNet10", "ModelNet10 (OFF meshes)", {"test": 3}),
        ("layouts/modelnet40_normal_resampled", "ModelNet40 (resampled text)", {"train": 2, "test": 2}),
        (
            "layouts/shapenetcore_partanno_segmentation_benchmark_v0_normal",
            "ShapeNetPart (text with normals)",
            {"train": 3, "test": 1},
        ),
    ],
)
def test_real_samples(pack, real_data, stored, folder, recognised, splits):
    answer = pack("real", source=real_data / folder)
    assert (answer["recognised"], answer["splits"]) == (recognised, splits)
    if recognised.startswith(("ModelNet", "DensePoint")):
        assert all(name.startswith(cloud["class"]) for name, cloud in stored("real", min(splits)).items())

import subprocess
import sys

import numpy as np
import pytest

from ssl3d.core.errors import BadInput
from ssl3d.data.readers import Shape, find_shapes, into_frame, load_clouds, sample_cloud

POINTS = np.random.default_rng(0).normal(size=(300, 3))


def restored(cloud):
    return cloud["points"].astype(float) * cloud["scale"] + cloud["centre"]


def test_meshes_are_sampled_by_area_with_blended_colours():
    corners = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [3, 0, 1], [0, 1, 1]], float)
    colors = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0]] * 2, np.uint8)
    cloud = sample_cloud(Shape(corners, np.array([[0, 0, 1], [0, 1, 2], [3, 4, 5]]), colors), 4000)
    points = restored(cloud)
    upper = points[:, 2] > 0.5
    assert upper.mean() == pytest.approx(0.75, abs=0.025)
    assert points[upper].mean(0) == pytest.approx([1, 1 / 3, 1], abs=0.04)
    assert cloud["colors"][:, 1] == pytest.approx(255 * points[:, 1], abs=1.5)


@pytest.mark.parametrize("count", [5000, 20000])
def test_a_prefix_is_a_fair_sample_of_an_ordered_scan(count):
    scan = Shape(np.linspace([0, 0, 0], [1, 0, 0], count))
    short, long = sample_cloud(scan, 256), sample_cloud(scan, 4096)
    assert np.array_equal(short["points"], long["points"][:256])
    assert np.histogram(restored(short)[:, 0], 4, (0, 1))[0].min() > 40


def test_a_sparse_cloud_gives_all_its_points_before_any_twice():
    cloud = sample_cloud(Shape(POINTS, parts=np.arange(300)), 700)
    assert sorted(cloud["parts"][:300]) == list(range(300))
    assert restored(cloud) == pytest.approx(POINTS[cloud["parts"]], abs=3e-3)


@pytest.mark.parametrize("up", "xyz")
def test_the_up_axis_is_turned_to_y_without_mirroring(up):
    axes = into_frame(np.eye(3), {"centre": 0, "scale": 1}, up)
    assert axes["xyz".index(up)].tolist() == [0, 1, 0]
    assert np.linalg.det(axes) == pytest.approx(1)
    cloud = sample_cloud(Shape(POINTS, parts=np.arange(300)), 300, up)
    assert into_frame(POINTS, cloud, up)[cloud["parts"]] == pytest.approx(cloud["points"], abs=1e-3)


@pytest.mark.parametrize(
    "points",
    [POINTS * 0.01 + 6e6, POINTS * 1e-12, POINTS * [1, 0, 1], POINTS[:2], POINTS[:3].repeat(500, 0)],
    ids=["far", "tiny", "flat", "two points", "duplicates"],
)
def test_awkward_clouds_keep_their_detail(tmp_path, points):
    np.save(tmp_path / "a.npy", points)
    [(_, cloud)] = load_clouds([tmp_path], len(points))
    assert np.linalg.norm(cloud["points"].astype(float), axis=1).max() == pytest.approx(1, abs=1e-3)
    assert abs(np.sort(restored(cloud), 0) - np.sort(points, 0)).max() < 1e-3 * cloud["scale"]


@pytest.mark.parametrize(
    "strays",
    [
        [[1e4, 0, 0]],
        [[0, 12, 0]],
        POINTS[:5] + 50,
        POINTS[:20] * 300,
        [[-9999] * 3] * 900,
        [[3e38] * 3],
        [[0] * 3] * 900,
    ],
    ids=["one", "near", "cluster", "scattered", "marker", "largest float", "no return"],
)
def test_strays_neither_shrink_nor_shift_a_scan_and_are_counted(tmp_path, caplog, strays):
    np.save(tmp_path / "clean.npy", POINTS)
    np.save(tmp_path / "dirty.npy", np.concatenate([strays, POINTS]))
    (_, clean), (_, dirty) = load_clouds([tmp_path], 300)
    assert all(np.array_equal(clean[field], dirty[field]) for field in clean)
    assert f"Dropped {len(strays)} " in caplog.text


@pytest.mark.parametrize(
    "part", [np.linspace([0, 2, 0], [0, 12, 0], 6), POINTS[:20] + 50], ids=["antenna", "second object"]
)
def test_real_parts_far_out_stay(part):
    cloud = sample_cloud(Shape(np.concatenate([POINTS, part])), 320)
    assert restored(cloud)[:, 1].max() == pytest.approx(part[:, 1].max(), rel=1e-2)


def test_a_cloud_depends_on_its_content_alone(tmp_path):
    np.save(tmp_path / "a.npy", POINTS)
    np.save(tmp_path / "b.npy", POINTS[::2])
    np.savetxt(tmp_path / "c ñ.XYZ", POINTS)
    clouds = dict(load_clouds([tmp_path], 64))
    first, last = (clouds[str(tmp_path / name)]["points"] for name in ("a.npy", "c ñ.XYZ"))
    assert np.array_equal(first, last)
    assert not np.array_equal(first, next(load_clouds([tmp_path / "a.npy"], 64, seed=1))[1]["points"])


def test_all_unusable_files_are_listed_together_and_skipped_only_on_request(tmp_path):
    np.save(tmp_path / "good.npy", POINTS)
    (tmp_path / "empty.ply").touch()
    (tmp_path / "link.obj").symlink_to("gone.obj")
    (tmp_path / "line.off").write_text("OFF\n3 1 0\n0 0 0\n1 0 0\n2 0 0\n3 0 1 2\n")
    with pytest.raises(BadInput, match=r"(?s)3 files.*it is empty.*no area.*is missing.*--skip-bad"):
        list(load_clouds([tmp_path], 64))
    assert [name for name, _ in load_clouds([tmp_path], 64, skip_bad=True)] == [str(tmp_path / "good.npy")]


def test_what_is_no_shape_is_passed_over(tmp_path):
    for name in ("a.ply", "._a.ply", ".git/b.txt", "__MACOSX/a.ply", "README.txt", "a.jpg", "out/f.npz"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    assert find_shapes([tmp_path, tmp_path / "a.ply"], ignore=[tmp_path / "out"]) == [tmp_path / "a.ply"]
    with pytest.raises(BadInput, match="no file or folder"):
        find_shapes([tmp_path / "b.ply"])


def test_files_that_describe_a_shape_are_no_shapes(tmp_path):
    shapes = ["camera_01.txt", "pose_7.npy", "room/coord.npy", "scan.xyz", "wall_labels.txt"]
    sides = ["poses.txt", "scan.labels.npy", "scan_normals.txt", "room/color.npy", "room/instance.npy"]
    (tmp_path / "room").mkdir()
    for name in shapes + sides:
        (np.save if name.endswith("npy") else np.savetxt)(tmp_path / name, abs(POINTS))
    np.save(tmp_path / "K.npy", np.eye(3))
    np.savetxt(tmp_path / "0.csv", np.eye(4)[:3], delimiter=",", header="world to camera")
    assert find_shapes([tmp_path]) == [tmp_path / name for name in shapes]


def test_a_point_table_loads_no_mesh_or_archive_library(tmp_path):
    np.savetxt(tmp_path / "a.xyz", POINTS)
    script = (
        "import sys; from ssl3d.data.readers import load_clouds; list(load_clouds(sys.argv[1:], 64));"
        "print(*{'trimesh', 'pandas', 'h5py', 'pypcd4'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", script, tmp_path]).strip()

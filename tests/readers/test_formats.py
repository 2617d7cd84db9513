import json
import struct

import numpy as np
import pytest
import trimesh
from plyfile import PlyData, PlyElement
from pypcd4 import Encoding, PointCloud

from ssl3d.data.readers import Unreadable, read_shape

BOX = trimesh.creation.box([1, 2, 3])
POINTS = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
COLORS = np.random.default_rng(1).integers(0, 256, (40, 3), np.uint8)
XYZ = "property float x\nproperty float y\nproperty float z\n"
PCD = "VERSION .5\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nWIDTH {0}\nPOINTS {0}\nDATA {1}\n"


def area(shape):
    return trimesh.triangles.area(shape.points[shape.triangles]).sum()


def records():
    fields = [(name, "f4") for name in "xyz"] + [(name, "u1") for name in ("red", "green", "blue")]
    return np.rec.fromarrays([*POINTS.T, *COLORS.T], fields)


def test_real_files_match_their_expected_values(real_data):
    folder = real_data / "formats"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        shape = read_shape(folder / name)
        assert len(shape.points) == expected["vertex_count"], name
        bounds = [shape.points.min(0), shape.points.max(0)]
        assert np.allclose(bounds, expected["bounds"], rtol=0, atol=1e-6), name
        assert (shape.colors is not None) == expected["has_colour"], name
        if "first_colour" in expected:
            assert shape.colors[0].tolist() == expected["first_colour"], name
        if "triangle_count" in expected:
            assert len(shape.triangles) == expected["triangle_count"], name
            assert area(shape) == pytest.approx(expected["surface_area"]), name


@pytest.mark.parametrize("kind", ["ply", "obj", "off", "stl", "stl_ascii"])
def test_a_mesh_reads_whole_and_is_refused_when_cut(tmp_path, kind):
    path = tmp_path / f"caja ñ.v2.{kind[:3].upper()}"
    exported = BOX.export(file_type=kind)
    content = exported if isinstance(exported, bytes) else exported.replace("\n", "\r\n").encode()
    path.write_bytes(content)
    shape = read_shape(path)
    assert np.array_equal(shape.points[shape.triangles], BOX.triangles)
    if kind != "obj":  # It announces no counts.
        path.write_bytes(content[:-30])
        with pytest.raises(Unreadable, match=path.name):
            read_shape(path)


@pytest.mark.parametrize("options", [{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}])
def test_ply_with_polygons_and_an_accented_comment(tmp_path, options):
    faces = np.array([([0, 1, 2],), ([0, 1, 2, 3, 4],)], [("vertex_indices", "O")])
    elements = [PlyElement.describe(records(), "vertex"), PlyElement.describe(faces, "face")]
    PlyData(elements, comments=["by NAME"], **options).write(path := tmp_path / "a.ply")
    path.write_bytes(path.read_bytes().replace(b"NAME", "Muñoz".encode()))
    shape = read_shape(path)
    assert np.allclose(shape.points, POINTS, rtol=1e-12)
    assert np.array_equal(shape.colors, COLORS)
    assert len(shape.triangles) == 4


def test_obj_counts_negative_indices_from_where_they_stand(tmp_path):
    path = tmp_path / "two.obj"
    path.write_text(
        "v 0 0 0\nv 1 0 0\nv 0 1 0\nusemtl a\nf -3/1 -2/1 -1/1\n"
        "o second\nv\t0 0 5\n  v 2 0 5\nv 0 2 5\nusemtl b\nf -3 -2 -1 # last\n"
    )
    assert read_shape(path).triangles.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_an_obj_without_faces_is_a_cloud(tmp_path):
    (path := tmp_path / "a.obj").write_text("v 0 0 0 1 0 0\nv 1 2 3 0 0.2 0\n")
    shape = read_shape(path)
    assert shape.triangles is None
    assert shape.colors.tolist() == [[255, 0, 0], [0, 51, 0]]


def test_off_with_glued_counts_colours_and_a_nan_vertex(tmp_path):
    path = tmp_path / "a.off"
    path.write_text(
        "COFF4 2 0\nnan 0 0 0 0 0 1\n0 0 0 9 8 7 1\n1 0 0 0 0 0 1\n0 1 0 0 0 0 1\n3 0 1 2\n3 1 2 3\n"
    )
    shape = read_shape(path)
    assert (shape.triangles.tolist(), shape.colors[0].tolist(), shape.dropped) == ([[0, 1, 2]], [9, 8, 7], 1)


@pytest.mark.parametrize("encoding", [Encoding.BINARY, Encoding.BINARY_COMPRESSED])
def test_pcd(tmp_path, encoding):
    columns = [*POINTS.T, PointCloud.encode_rgb(COLORS)]
    PointCloud.from_points(columns, ("x", "y", "z", "rgb"), [np.float32] * 4).save(
        tmp_path / "a.pcd", encoding
    )
    shape = read_shape(tmp_path / "a.pcd")
    assert np.array_equal(shape.points, POINTS)
    assert np.array_equal(shape.colors, COLORS)


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a.ply", f"ply\nformat ascii 1.0\nelement vertex 2\n{XYZ}end_header\n"),
        ("a.pcd", PCD.format(2, "ascii")),
    ],
)
def test_survey_coordinates_declared_as_float32_keep_their_detail(tmp_path, name, header):
    (tmp_path / name).write_text(header + "665171.001 5648340.001 0\n665171.002 5648340.003 0\n")
    assert np.diff(read_shape(tmp_path / name).points, axis=0)[0] == pytest.approx(
        [0.001, 0.002, 0], rel=1e-5
    )


def test_arrays(tmp_path):
    table = np.column_stack([POINTS, COLORS])
    for name, array in {
        "rows": table,
        "columns": table.T,
        "batch": table[None],
        "records": records(),
    }.items():
        np.save(tmp_path / name, array)
    np.savez(tmp_path / "named", points=POINTS, colors=COLORS / 255, normals=POINTS)
    np.savez_compressed(tmp_path / "alone", table)
    for path in tmp_path.iterdir():
        shape = read_shape(path)
        assert np.array_equal(shape.points, POINTS), path
        assert np.array_equal(shape.colors, COLORS), path


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((5, 40, 3)), "one cloud a file"),
        (np.zeros((0, 3)), "no points|cannot be read"),
        (np.ones((9, 3)), "single point"),
        (np.full((9, 3), np.nan), "NaN"),
        (POINTS * np.float64(1e200), "beyond"),
        (np.array([{"points": 1}]), "cannot be read"),
    ],
)
def test_unfit_arrays(tmp_path, array, cause):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(Unreadable, match=cause):
        read_shape(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "a.ply",
            f"ply\nformat binary_little_endian 1.0\nelement vertex {10**10}\n{XYZ}end_header\n",
            "limit",
        ),
        (
            "a.ply",
            f"ply\nformat ascii 1.0\nelement vertex 3\n{XYZ}end_header\n0 0 0\n1 1 1\n",
            "shorter than its header",
        ),
        ("a.ply", "<html>Not found</html>", "no PLY header"),
        ("a.off", f"OFF\n{10**10} 1 0\n", "limit"),
        ("a.off", "OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 7\n", "vertex that does not exist"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 7\n", "vertex that does not exist|cannot be read"),
        ("a.obj", "# nothing\n", "no points"),
        ("a.pcd", PCD.format(10**10, "binary"), "limit"),
        ("a.pcd", PCD.format(3, "binary") + "\0" * 24, "announces 3"),
        ("a.pts", f"{10**10}\n0 0 0\n", "limit"),
        ("a.stl", "\0" * 80 + struct.pack("<I", 4 * 10**9).decode("latin1"), "limit"),
        ("a.npz", "PK", "cannot be read"),
        ("a.las", "LASF", "cannot be read"),
        ("a.fbx", "Kaydara", "convert"),
        ("a.xyz", "", "empty"),
    ],
)
def test_unfit_files(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content.encode("latin1"))
    with pytest.raises(Unreadable, match=cause):
        read_shape(tmp_path / name)


def test_a_file_beyond_the_size_limit_is_not_opened(tmp_path):
    with (tmp_path / "a.xyz").open("wb") as file:
        file.truncate(9 * 2**30)
    with pytest.raises(Unreadable, match="8 GiB"):
        read_shape(tmp_path / "a.xyz")

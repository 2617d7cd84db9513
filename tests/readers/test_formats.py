import json
import struct
import sys
from pathlib import Path

import laspy
import numpy as np
import pye57
import pytest
import trimesh
from PIL import Image
from plyfile import PlyData, PlyElement
from pypcd4 import Encoding, PointCloud
from scipy.spatial.transform import Rotation
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial

from ssl3d.data.readers import Unreadable, read_shape, sample_cloud

FILES = Path(__file__).with_name("files")
BOX = trimesh.creation.box([1, 2, 3])
POINTS = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
COLORS = np.random.default_rng(1).integers(0, 256, (40, 3), np.uint8)
XYZ = "property float x\nproperty float y\nproperty float z\n"
TRIANGLE = "OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n"
PCD = "VERSION .5\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nWIDTH {0}\nPOINTS {0}\nDATA {1}\n"


def area(shape):
    return trimesh.triangles.area(shape.points[shape.triangles]).sum()


def records():
    fields = [(name, "f4") for name in "xyz"] + [(name, "u1") for name in ("red", "green", "blue")]
    return np.rec.fromarrays([*POINTS.T, *COLORS.T], fields)


def assert_matches(path, expected, columns=None):
    shape = read_shape(path, columns)
    assert len(shape.points) == expected["vertex_count"], path
    bounds = [shape.points.min(0), shape.points.max(0)]
    assert np.allclose(bounds, expected["bounds"], rtol=0, atol=1e-6), path
    assert (shape.colors is not None) == expected["has_colour"], path
    assert shape.dropped == expected.get("dropped", 0), path
    if "first_colour" in expected:
        assert shape.colors[0].tolist() == expected["first_colour"], path
    if "parts" in expected:
        assert np.unique(shape.parts).tolist() == expected["parts"], path
    if "triangle_count" in expected:
        assert len(shape.triangles) == expected["triangle_count"], path
    if "surface_area" in expected:
        assert area(shape) == pytest.approx(expected["surface_area"]), path


def test_real_files_match_their_expected_values(real_data):
    for name, expected in json.loads((real_data / "formats/expected.json").read_text()).items():
        assert_matches(real_data / "formats" / name, expected)


@pytest.mark.parametrize("case", sorted({path.name for path in FILES.iterdir()} - {"side-files"}))
def test_files_as_tools_write_them(case):
    expected = json.loads((FILES / case / "expected.json").read_text())
    path = FILES / case / expected["file"]
    if expected.get("may_refuse"):
        with pytest.raises(Unreadable, match="--columns"):
            read_shape(path)
    assert_matches(path, expected, "x,y,z,intensity" if expected.get("may_refuse") else None)


@pytest.mark.parametrize("suffix", ["obj", "off", "ply"])
def test_a_concave_polygon_keeps_its_surface_and_its_side_from_any_first_corner(tmp_path, suffix):
    comb = np.array([[0, 0], [5, 0], [5, 3], [4, 3], [4, 1], [3, 1], [3, 3], [2, 3], [2, 1], [0, 1]])
    for seed in range(len(comb)):
        turn = Rotation.random(rng=seed)
        rows = [" ".join(map(str, row)) for row in turn.apply(np.pad(comb, ((0, 0), (0, 1)))) + 1e6]
        face = " ".join(map(str, np.roll(np.arange(10), seed) + (suffix == "obj")))
        faces = "element face 1\nproperty list uchar int vertex_indices\n"
        lines = {
            "obj": [*(f"v {row}" for row in rows), f"f {face}"],
            "off": ["OFF 10 1 0", *rows, f"10 {face} 255 0 0"],
            "ply": [f"ply\nformat ascii 1.0\nelement vertex 10\n{XYZ}{faces}end_header", *rows, f"10 {face}"],
        }
        (path := tmp_path / f"comb.{suffix}").write_text("\n".join(lines[suffix]))
        assert area(shape := read_shape(path)) == pytest.approx(9)
        assert np.allclose(sample_cloud(shape, 64)["normals"], turn.apply([0, 0, 1]), atol=1e-3)


@pytest.mark.parametrize("order", "<>")
def test_binary_ply_with_odd_names_wide_integers_padding_and_strips(tmp_path, order):
    header = (
        f"ply\r\nformat binary_{'little' if order == '<' else 'big'}_endian 1.0\nelement vertex 6\n{XYZ}"
        "property list uchar uchar _\nproperty float scalar_Dip (degrees)\nproperty list uchar uchar _\n"
        "property uint64 label\nproperty ushort scalar_Intensity\n"
        "element tristrips 1\nproperty list int int64 vertex_indices\nend_header\n"
    )
    rows = [struct.pack(f"{order}3fBBfBQH", i // 2, i % 2, 0, 1, 9, 45, 0, i, 300 * i) for i in range(6)]
    strips = struct.pack(f"{order}i10q", 10, 0, 1, 2, -1, 1, 1, 2, 3, 4, 5)
    (tmp_path / "a.ply").write_bytes(b"".join([header.encode(), *rows, strips]))
    shape = read_shape(tmp_path / "a.ply")
    assert (shape.parts.tolist(), shape.intensity[5], area(shape)) == (list(range(6)), 1500, 2)
    assert (sample_cloud(shape, 64)["normals"] == [0, 0, -1]).all()
    assert shape.notes == ("these fields were left out: scalar_Dip (degrees)",)


@pytest.mark.parametrize(
    ("kind", "value"), [("U", 0xFF102030), ("F", 0xFF102030), ("F", 0x102030 * 2.0**-149)]
)
def test_text_pcd_with_packed_colours_normals_and_no_points_line(tmp_path, kind, value):
    (tmp_path / "a.pcd").write_text(
        f"FIELDS normal_x normal_y normal_z rgb x y z\r\nSIZE 4 4 4 4 4 4 4\r\nTYPE F F F {kind} F F F\r\n"
        f"WIDTH 1\r\nHEIGHT 2\r\nDATA ascii\r\n0 0 2 {value} 1 2 3 \r\nnan nan nan {value}\t4 5 6\r\n"
    )
    cloud = sample_cloud(read_shape(tmp_path / "a.pcd"), 2, up="z")
    assert cloud["colors"].tolist() == [[16, 32, 48]] * 2
    assert sorted(cloud["normals"].tolist()) == [[0, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(("suffix", "version", "depth"), [("las", 2, 1), ("LAZ", 7, 257), ("laz", 0, 0)])
def test_las(tmp_path, suffix, version, depth):
    survey = laspy.create(point_format=version)
    survey.header.scales, survey.header.offsets = [0.001] * 3, [665_000, 5_648_000, 0]
    survey.x, survey.y, survey.z = (points := POINTS.astype(float).round(3) + survey.header.offsets).T
    survey.intensity, survey.classification = 1000 * np.arange(40), np.arange(40) % 7
    survey.withheld = np.arange(40) == 39
    if depth:
        survey.red, survey.green, survey.blue = COLORS.T.astype(np.uint16) * depth
    survey.write(path := tmp_path / f"tile.{suffix}")
    shape = read_shape(path)
    assert abs(shape.points - points[:39]).max() < 1e-6
    assert np.array_equal(shape.colors, COLORS[:39] if depth else None)
    assert (shape.intensity[38], shape.parts[6], shape.dropped) == (38_000, 6, 1)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(Unreadable):
        read_shape(path)


def test_e57_scans_stand_at_their_poses_without_their_invalid_points(tmp_path):
    names = ["cartesianX", "cartesianY", "cartesianZ", "colorRed", "colorGreen", "colorBlue"]
    scan = dict(zip(names, [*POINTS.T.astype(float), *COLORS.T], strict=True))
    scan["cartesianInvalidState"] = (np.arange(40) == 39).astype("b")
    with pye57.E57(str(tmp_path / "site.e57"), "w") as file:
        file.write_scan_raw(scan | {"intensity": np.linspace(0, 1, 40)})
        file.write_scan_raw(scan, rotation=np.array([0.0, 0, 0, 1]), translation=np.array([9.0, 0, 0]))
    shape = read_shape(tmp_path / "site.e57")
    assert np.allclose(shape.points, [*POINTS[:39], *(POINTS[:39] * [-1, -1, 1] + [9, 0, 0])], atol=1e-6)
    assert np.array_equal(shape.colors[39:], COLORS[:39])
    assert (shape.dropped, shape.intensity) == (2, None)
    assert "intensity" in shape.notes[0]


def test_gltf_parts_stand_in_their_scene_with_their_colours(tmp_path):
    painted, plain = BOX.copy(), BOX.copy()
    painted.visual.vertex_colors = [10, 20, 30]
    plain.visual = TextureVisuals(material=PBRMaterial(baseColorFactor=[200, 0, 0, 255]))
    # The picture's top is green. Its corners alone would not show where that ends.
    picture = Image.fromarray(np.uint8([[[0, 255, 0]], [[0, 0, 255]], [[0, 0, 255]], [[0, 0, 255]]]))
    square = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
    visual = TextureVisuals(square[:, :2], PBRMaterial(baseColorTexture=picture))
    scene = trimesh.Scene(trimesh.Trimesh(4 * square + [20, 0, 0], [[0, 1, 2], [0, 2, 3]], visual=visual))
    scene.add_geometry(painted, transform=np.diag([-1.0, 1, 1, 1]))
    scene.add_geometry(plain, transform=trimesh.transformations.translation_matrix([10, 0, 0]))
    for name in ("a.glb", "a.gltf"):
        scene.export(tmp_path / name)
        shape = read_shape(tmp_path / name)
        assert area(shape) == pytest.approx(60)
        cloud = sample_cloud(shape, 2000)
        x, y, _ = (points := cloud["points"].astype(float) * cloud["scale"] + cloud["centre"]).T
        places = {(10, 20, 30): x < 5, (200, 0, 0): abs(x - 10) < 5}
        places |= {(0, 255, 0): (x > 15) & (y > 3.02), (0, 0, 255): (x > 15) & (y < 2.98)}
        assert all(rows.any() and (cloud["colors"][rows] == color).all() for color, rows in places.items())
        assert ((points * cloud["normals"]).sum(1)[x < 5] > 0).all()
    BOX.export(tmp_path / "bare.glb")
    assert read_shape(tmp_path / "bare.glb").colors is None


@pytest.mark.parametrize("mode", [0, 4], ids=["points", "triangles"])
@pytest.mark.parametrize("attributes", [{"POSITION": 0}, {"POSITION": 0, "COLOR_0": 1}])
def test_gltf_with_16_bit_colours_or_none(tmp_path, mode, attributes):
    (tmp_path / "a.bin").write_bytes(POINTS[:3].tobytes() + np.uint16([40000, 20000, 0, 65535] * 3).tobytes())
    document = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"mode": mode, "attributes": attributes}]}],
        "buffers": [{"byteLength": 60, "uri": "a.bin"}],
        "bufferViews": [{"buffer": 0, "byteLength": 36}, {"buffer": 0, "byteOffset": 36, "byteLength": 24}],
        "accessors": [
            {"bufferView": 0, "componentType": 5126, "count": 3, "type": "VEC3"},
            {"bufferView": 1, "componentType": 5123, "count": 3, "type": "VEC4", "normalized": True},
        ],
    }
    (tmp_path / "a.gltf").write_text(json.dumps(document))
    shape = read_shape(tmp_path / "a.gltf")
    assert np.array_equal(shape.points, POINTS[:3])
    assert np.array_equal(shape.colors, [[156, 78, 0]] * 3 if "COLOR_0" in attributes else None)


def step_of(mesh, prefix):
    """A faceted solid in the given SI unit."""
    lines = []

    def add(entity):
        lines.append(f"#{len(lines) + 1}={entity};")
        return f"#{len(lines)}"

    def vector(kind, values):
        return add(f"{kind}('',({','.join(f'{value:.6f}' for value in values)}))")

    points, faces = [vector("CARTESIAN_POINT", point) for point in mesh.vertices], []
    for face, normal in zip(mesh.faces, mesh.face_normals, strict=True):
        loop = add(f"POLY_LOOP('',({','.join(points[corner] for corner in face)}))")
        axes = add(f"AXIS2_PLACEMENT_3D('',{points[face[0]]},{vector('DIRECTION', normal)},$)")
        bound, plane = add(f"FACE_OUTER_BOUND('',{loop},.T.)"), add(f"PLANE('',{axes})")
        faces.append(add(f"FACE_SURFACE('',({bound}),{plane},.T.)"))
    shell = add(f"CLOSED_SHELL('',({','.join(faces)}))")
    solid, unit = (
        add(f"FACETED_BREP('',{shell})"),
        add(f"(LENGTH_UNIT()NAMED_UNIT(*)SI_UNIT({prefix},.METRE.))"),
    )
    units = f"GLOBAL_UNIT_ASSIGNED_CONTEXT(({unit}))"
    context = add(f"(GEOMETRIC_REPRESENTATION_CONTEXT(3){units}REPRESENTATION_CONTEXT('',''))")
    drawn = add(f"FACETED_BREP_SHAPE_REPRESENTATION('',({solid}),{context})")
    formation = add("PRODUCT_DEFINITION_FORMATION('',''," + add("PRODUCT('a','a','',())") + ")")
    defined = add("PRODUCT_DEFINITION_SHAPE('',''," + add(f"PRODUCT_DEFINITION('','',{formation},$)") + ")")
    add(f"SHAPE_DEFINITION_REPRESENTATION({defined},{drawn})")
    header = (
        "FILE_DESCRIPTION((''),'2;1');FILE_NAME('','',(''),(''),'','','');FILE_SCHEMA(('AUTOMOTIVE_DESIGN'));"
    )
    return "\n".join(["ISO-10303-21;HEADER;", header, "ENDSEC;DATA;", *lines, "ENDSEC;END-ISO-10303-21;"])


@pytest.mark.parametrize(("prefix", "millimetres"), [(".MILLI.", 1), ("$", 1000)])
def test_step_is_read_in_millimetres(tmp_path, prefix, millimetres):
    (tmp_path / "pieza ñ.STP").write_text(step_of(BOX, prefix))
    shape = read_shape(tmp_path / "pieza ñ.STP")
    assert np.ptp(shape.points, axis=0) / millimetres == pytest.approx([1, 2, 3])
    assert area(shape) / millimetres**2 == pytest.approx(22)


@pytest.mark.parametrize(("suffix", "package"), [("step", "cascadio"), ("e57", "pye57")])
def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch, suffix, package):
    monkeypatch.setitem(sys.modules, package, None)
    (tmp_path / f"a.{suffix}").write_text("content")
    with pytest.raises(Unreadable, match=rf"pip install 'ssl3d\[{suffix}\]'"):
        read_shape(tmp_path / f"a.{suffix}")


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


@pytest.mark.parametrize("faces", ["", "property list uchar int vertex_indices\n"], ids=["PCL", "MeshLab"])
def test_a_binary_ply_cloud_with_an_empty_face_element(tmp_path, faces):
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex 1014\n{XYZ}element face 0\n{faces}"
    points = np.resize(POINTS, (1014, 3))
    # The file ends at the edge of a page, where an empty mapping fails.
    (tmp_path / "a.ply").write_bytes(
        f"{header}comment ".ljust(4204).encode() + b"\nend_header\n" + points.tobytes()
    )
    assert np.array_equal(read_shape(tmp_path / "a.ply").points, points)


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
            "announces 3 rows but holds 2",
        ),
        ("a.ply", "<html>Not found</html>", "no PLY header"),
        ("a.off", f"OFF\n{10**10} 1 0\n", "limit"),
        ("a.off", "OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 7\n", "vertex that does not exist"),
        ("a.off", TRIANGLE + "3 0 1 1.5\n", "vertex that does not exist"),
        ("a.off", TRIANGLE + "3 0 1 two\n", "'two' where a number belongs"),
        ("a.off", TRIANGLE + "4 0 1\n2\n", "announces 1 faces but holds 0"),
        ("a.off", TRIANGLE + "-3 0 1 2\n", "announces 1 faces but holds 0"),
        ("a.off", TRIANGLE + "1e18 0 1 2\n", "announces 1 faces but holds 0"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 7\n", "vertex that does not exist|cannot be read"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 0 1 2\n", "vertex that does not exist"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf -1 -2 -5\n", "vertex that does not exist"),
        ("a.obj", "v 0 0 0\nv 1 0\nv 0 1 0\nf 1 2 3\n", "lacks a coordinate"),
        ("a.obj", "v 0 0 0\nv 1 0 0,5\nv 0 1 0\nf 1 2 3\n", "cannot be read"),
        (
            "a.ply",
            f"ply\nformat ascii 1.0\nelement vertex 2\n{XYZ}end_header\n0 0 0 9\n1 1 1 9\n",
            "row 0: expected end-of-line",
        ),
        ("a.obj", "# nothing\n", "no points"),
        ("a.pcd", PCD.format(10**10, "binary"), "limit"),
        ("a.pcd", PCD.format(3, "binary") + "\0" * 24, "announces 3"),
        ("a.pts", f"{10**10}\n0 0 0\n", "limit"),
        ("a.stl", "\0" * 80 + struct.pack("<I", 4 * 10**9).decode("latin1"), "limit"),
        ("a.npz", "PK", "cannot be read"),
        ("a.las", "LASF", "cannot be read"),
        ("a.step", "ISO-10303-21;", "no surface"),
        ("a.e57", "ASTM-E57", "cannot be read"),
        ("a.laz", "LASF" + "\1" * 400, "does not fit its size"),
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


@pytest.mark.parametrize("end", ["\r", "\r\n", "\n"])
def test_any_line_end_in_pcd_ply_and_off(tmp_path, end):
    points = np.frombuffer(b"\n" + POINTS.tobytes()[1:], "f4").reshape(-1, 3)
    rows = "".join(f"{x} {y} {z}\n" for x, y, z in points.tolist())
    files = {
        "a.pcd": PCD.format(40, "ascii") + rows,
        "b.pcd": PCD.format(40, "binary"),
        "a.ply": f"ply\nformat ascii 1.0\nelement vertex 40\n{XYZ}end_header\n{rows}",
        "a.off": "OFF\n40\n0 0\n" + rows.replace(" ", "\n", 5),
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.replace("\n", end).encode() + points.tobytes() * (name == "b.pcd"))
        assert np.array_equal(read_shape(tmp_path / name).points, points), name


def test_text_ply_with_comments_ragged_lists_and_a_missing_camera(tmp_path):
    (path := tmp_path / "a.ply").write_text(
        "ply\nformat ascii 1.0\nelement face 2\nproperty uchar flags\n"
        "property list uchar int vertex_indices\n"
        f"element vertex 5\n{XYZ.replace('float', 'real')}property list uchar int views\nproperty int label\n"
        "element camera 1\nproperty float focal\nend_header\n"
        "0 4 0 1 2 3\n\n# the second\n0 3 0 1 2\n"
        "0 0 0 2 8 9 1\n2 0 0 0 2 # none\n2 1 0 1 9 3\n0 1 0 1 9 4\n-nan(ind) 0 0 0 5"
    )
    assert (area(shape := read_shape(path)), shape.parts.tolist()) == (3, [1, 2, 3, 4])


def test_off_with_wrapped_and_coloured_faces_and_a_closing_remark(tmp_path):
    (path := tmp_path / "a.off").write_text(
        "OFF\n5 3 0\n0 0\n0\n1 0 0 9\n1 1 0\n0 1 0\n0 0 1.#QNAN\n"
        "3 0\n1 2 0.5 0.5 0.5\n3 0 2 3 7\n3\n2\n3 4\nSaved by a modeller\n"
    )
    shape = read_shape(path)
    assert (shape.triangles.tolist(), area(shape), shape.dropped) == ([[0, 1, 2], [0, 2, 3]], 1, 1)


def test_convex_polygons_are_cut_as_they_were_for_stored_datasets(tmp_path):
    faces = [[0, 1, 2, 3], [0, 1, 2], [1, 2, 3, 4], [0, 1, 2, 3, 4]]
    lines = [f"v {x} {x * x} 0" for x in range(5)] + [f"f {' '.join(str(i + 1) for i in f)}" for f in faces]
    (path := tmp_path / "a.obj").write_text("\n".join(lines))
    assert np.array_equal(read_shape(path).triangles, trimesh.geometry.triangulate_quads(faces))

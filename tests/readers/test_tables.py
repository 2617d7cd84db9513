import numpy as np
import pytest

from ssl3d.data.readers import Unreadable, read_shape

RANDOM = np.random.default_rng(0)
POINTS = (RANDOM.uniform(0, 30, (150, 3)) + np.array([665_171, 5_648_340, -15])).round(4)
COLORS = RANDOM.integers(0, 256, (150, 3))
NORMALS = RANDOM.normal(size=(150, 3))
NORMALS /= np.linalg.norm(NORMALS, axis=1, keepdims=True)
ROWS = [[*map(str, point), *map(str, color)] for point, color in zip(POINTS, COLORS, strict=True)]


def table(rows=ROWS, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


def with_columns(*blocks):
    return table([list(map(str, row)) for row in np.column_stack([POINTS, *blocks])], " ")


@pytest.fixture
def read(tmp_path):
    def read(text, name="scan.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_shape(tmp_path / name)

    return read


SAME = {
    "commas": table(),
    "blanks": table(delimiter="   "),
    "tabs": table(delimiter="\t"),
    "tabs and blanks": table([[f"{x}\t\t{y}", *rest] for x, y, *rest in ROWS], " "),
    "padded": table(delimiter=", "),
    "pipes": table(delimiter="|"),
    "decimal commas": table(delimiter=";").replace(".", ","),
    "decimal commas and blanks": table(delimiter=" ").replace(".", ","),
    "quoted decimal commas": table([[f'"{cell}"'.replace(".", ",") for cell in row] for row in ROWS]),
    "crlf": table().replace("\n", "\r\n"),
    "cr": table().replace("\n", "\r"),
    "trailing delimiter": "x,y,z,r,g,b\n" + table().replace("\n", ",\n"),
    "empty rows": ",,,,,\n" + table(ROWS[:9]) + "\n,,,,,\n" + table(ROWS[9:]) + ",,,,,\n" * 30,
    "title": "Scan 3 of 12, año 2024\n\nX (m),Y (m),Z (m),Red,Green,Blue\n" + table(),
    "comments": "# made by a scanner\n" + table(ROWS[:5], " ") + "# more\n" + table(ROWS[5:], " "),
    "lead-in": "# columns: x y z r g b\n" + table(delimiter=" "),
    "CloudCompare": "//X Y Z R G B\n150\n" + table(delimiter=" "),
    "other order": "b,g,r,elevation,northing,easting\n" + table([row[::-1] for row in ROWS]),
    "text column": "note,x,y,z,r,g,b\n" + table([['"wall, north"', *row] for row in ROWS]),
    "point names": table([[f"P{number}", *row] for number, row in enumerate(ROWS)]),
    "empty columns": table([["", "", *row] for row in ROWS]),
    "pandas": "0,1,2,3,4,5\n" + table(),
    "pandas index": ",0,1,2,3,4,5\n" + table([[str(number), *row] for number, row in enumerate(ROWS)]),
    "joined files": "x,y,z,r,g,b\n" + table(ROWS[:120]) + "x,y,z,r,g,b\n" + table(ROWS[120:]),
    "typographic minus": table().replace("-", "−"),
    "colours, normals": with_columns(COLORS, NORMALS),
    "normals, colours": with_columns(NORMALS, COLORS),
    "fractions": with_columns(COLORS / 255),
}


@pytest.mark.parametrize("way", SAME)
def test_a_table_reads_the_same_however_it_is_saved(read, way):
    shape = read(SAME[way])
    assert np.array_equal(shape.points, POINTS)
    assert np.array_equal(shape.colors, COLORS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(read, encoding):
    assert np.array_equal(read(SAME["title"], "Año 1.5 b.TXT", encoding).points, POINTS)


def test_normals_are_not_colours(read):
    assert read(with_columns(abs(NORMALS))).colors is None


def test_colours_that_could_be_in_two_places_are_left_out_unless_the_format_says(read):
    text = with_columns(COLORS[:, 2], COLORS)
    unclear = read(text, "scan.xyz")
    assert unclear.colors is None
    assert "(4, 5, 6, 7) were left out; --columns" in unclear.notes[0]
    assert np.array_equal(read("150\n" + text, "scan.pts").colors, COLORS)


@pytest.mark.parametrize("placeholder", ["nan", "NaN", "inf", "", "#N/A", "-nan(ind)"])
def test_placeholders_are_dropped_and_counted(read, placeholder):
    shape = read(table([*ROWS[:7], [placeholder] * 3 + ["0"] * 3, *ROWS[7:]]))
    assert shape.dropped == 1
    assert np.array_equal(shape.points, POINTS)
    assert np.array_equal(shape.colors, COLORS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table() + "1.0,2.0\n", "line 151"),
        (table() + "1,5,2.0,3.0,1,2,3\n", "line 151"),
        ("1.0,oops,3.0,1,2,3\n" + table(), "line 1 has 'oops'"),
        (table([[f"{float(cell):,}" for cell in row] for row in ROWS], ";"), "line 1 has '665,1"),
        (table([[f"{float(cell):,}".replace(",", " ") for cell in row] for row in ROWS], "\t"), "has '665 1"),
        (table([[f"{x}m", f"{y}m", f"{z}m", *rest] for x, y, z, *rest in ROWS]), "not plain numbers"),
        ("1,234\t567\t2,000\n800\t1,500\t12\n", "thousands or decimals"),
        (table([row[:3] for row in ROWS]).replace(".", ","), "columns or decimals"),
        ("x,y,z\n" + table([row[:3] for row in ROWS]).replace(".", ","), "columns or decimals"),
        ("time,u,v,w,p,q\n" + table(), "has no x, y and z"),
        ("id,x,y\n1,0.5,2\n2,3,4\n", "has no x, y and z"),
        ("lat,lon,alt\n48.1,11.5,520\n48.2,11.6,521\n", "project"),
        ("x,y\n1,2\n3,4\n", "no rows of three plain numbers"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_ambiguous_or_broken_names_its_cause(read, text, cause):
    with pytest.raises(Unreadable, match=cause):
        read(text)


def test_a_cut_pts_file_is_refused(read):
    with pytest.raises(Unreadable, match="announces 200 points but holds 150"):
        read("200\n" + table(), "scan.pts")

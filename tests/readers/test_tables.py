import numpy as np
import pytest

from ssl3d.core.errors import BadInput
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
    def read(text, name="scan.csv", encoding="utf-8", columns=None):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_shape(tmp_path / name, columns)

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
    "numbered things": "what,x,y,z,r,g,b\n" + table([["Pole #2", *row] for row in ROWS]),
    "remarks": table().replace("\n", " # checked, twice\n", 9),
    "point names": table([[f"P{number}", *row] for number, row in enumerate(ROWS)]),
    "empty columns": table([["", "", *row] for row in ROWS]),
    "export details": "sep=,\nDate,2024,3,1,,\nOffset,1,2,3,4,5\nx,y,z,r,g,b\nm,m,m,,,\n" + table(),
    "title with numbers": "Scan 2024 03 01\n" + table(delimiter=" "),
    "ParaView": '"RGB:0","RGB:1","RGB:2","Points:0","Points:1","Points:2"\n'
    + table([[*row[3:], *row[:3]] for row in ROWS]),
    "CloudCompare with fields": "//X;Y;Z;R;G;B;Dip (degrees);Scalar field\n"
    + table([[*row, "4", "nan"] for row in ROWS], ";"),
    "names with blanks": "//X Y Z R G B Scalar field\n" + table([[*row, "4"] for row in ROWS], " "),
    "quoted and padded": table([[f'"{cell}"' for cell in row] for row in ROWS], ", "),
    "quoted and blank": '"x" "y" "z" "r" "g" "b"\n'
    + table([[f'"{cell}"' for cell in row] for row in ROWS], " "),
    "classes after colours": with_columns(COLORS, np.arange(150) % 13),
    "comment about axes": "# the unit of x y z is the metre\n" + table(delimiter=" "),
    "pandas": "0,1,2,3,4,5\n" + table(),
    "pandas index": ",0,1,2,3,4,5\n" + table([[str(number), *row] for number, row in enumerate(ROWS)]),
    "pandas with decimal commas": "0;1;2;3;4;5\n" + table(delimiter=";").replace(".", ","),
    "aligned": table([[cell.rjust(14) for cell in [*row, ""]] for row in ROWS], ""),
    "padded on both sides": table(delimiter=" , "),
    "names that are numbers": "x,y,z,r,g,b,450,550\n" + table([[*row, "0.5", "0.2"] for row in ROWS]),
    "names in a later comment": table(ROWS[:5]) + "# x,y,z,r,g,b\n" + table(ROWS[5:]),
    "dates beside decimal commas": "day;x;y;z;r;g;b\n"
    + table([["01.03.2024", *(cell.replace(".", ",") for cell in row)] for row in ROWS], ";"),
    "units between": "x,unit,y,unit,z,r,g,b\n" + table([[x, "m", y, "m", *rest] for x, y, *rest in ROWS]),
    "a note of two lines": "x,y,z,r,g,b,note\n" + table([[*row, '"old\ndoor"'] for row in ROWS]),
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
    shape = read(with_columns(abs(NORMALS)))
    assert shape.colors is None
    assert np.array_equal(shape.normals, abs(NORMALS))


@pytest.mark.parametrize(
    "others",
    [
        [COLORS[:, 0], 1 + np.arange(150) % 3, np.arange(150) % 7],
        [COLORS[:, 0], np.arange(150) % 32, 10 * (np.arange(150) % 9)],
        [1 + np.arange(150) % 3, 3 - np.arange(150) % 2, np.arange(150) % 4],
        [RANDOM.random((150, 3))],
    ],
    ids=["intensity, return, class", "intensity, ring, label", "returns, class", "measurements"],
)
def test_other_unnamed_columns_are_left_out_with_a_note(read, others):
    shape = read(with_columns(*others))
    assert (shape.colors, shape.normals) == (None, None)
    assert "(4, 5, 6) were left out" in shape.notes[0]


@pytest.mark.parametrize(
    "numbers", [range(150), RANDOM.permutation(150), np.arange(150) / 7], ids=["rising", "shuffled", "times"]
)
def test_point_numbers_and_times_are_never_guessed_and_columns_names_them(read, numbers):
    text = table([[str(number), *row] for number, row in zip(numbers, ROWS, strict=True)])
    with pytest.raises(Unreadable, match=r"x or a point's number.*--columns"):
        read(text)
    shape = read(text, columns="id,x,y,z,intensity")
    assert np.array_equal(shape.points, POINTS)
    assert np.array_equal(shape.intensity, COLORS[:, 0])


def test_columns_beats_a_header_and_must_fit(read):
    assert np.array_equal(read("x,y,z,r,g,b\n" + table(), columns="Y, X, Z").points, POINTS[:, [1, 0, 2]])
    with pytest.raises(BadInput, match="7 columns are named"):
        read(table(), columns="_,_,_,_,x,y,z")
    with pytest.raises(BadInput, match="must name x, y and z"):
        read(table(), columns="x,y")


def test_normals_intensity_and_unlabelled_points_are_kept(read):
    labels = np.where(np.arange(150) % 3 == 2, np.nan, np.arange(150) % 3 - 1)
    shape = read("x y z Nx Ny Nz Intensity label\n" + with_columns(NORMALS, COLORS[:, 0], labels))
    assert np.array_equal(shape.normals, NORMALS)
    assert np.array_equal(shape.intensity, COLORS[:, 0])
    assert shape.parts[:3].tolist() == [-1, 0, -1]
    assert "labels were left out" in read("x y z label\n" + with_columns(NORMALS[:, 0])).notes[0]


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
        ("1.0,oops,3.0,1,2,3\n" + table(), "line 1 .*oops"),
        (table([[f"{float(cell):,}" for cell in row] for row in ROWS], ";"), "line 1 .*665,1.*thousands"),
        (
            table([[f"{float(cell):,}".replace(",", " ") for cell in row] for row in ROWS], "\t"),
            "665 1.*thousands",
        ),
        (table([[f"{x}m", f"{y}m", f"{z}m", *rest] for x, y, z, *rest in ROWS]), "not plain numbers"),
        ("1,234\t567\t2,000\n800\t1,500\t12\n", "thousands or decimals"),
        (table([row[:3] for row in ROWS]).replace(".", ","), "columns or decimals"),
        ("x,y,z\n" + table([row[:3] for row in ROWS]).replace(".", ","), "names 3 columns"),
        (table([[f"{i % 9},{i % 7}"] * 3 for i in range(50)]), "columns or decimals"),
        (table([["0.5"] * 600] * 3), "one point a row"),
        (table([[str(i // 10), str(i % 10), *row] for i, row in enumerate(ROWS)], " "), "row or time"),
        (table(delimiter=";").replace("\n", "\r\n") * 160 + "1;2;x;4;5;6", "line 24001 .*1;2;x"),
        ("x,y,z,r,g,b,note\n" + table([[*row, '"'] for row in ROWS]), "quotation mark stays open"),
        (table().replace("\n", ",\n", 4), "line 1 "),
        (table([[" ".join(row[:3]), *row[3:]] for row in ROWS], "\t"), "line 1 "),
        (table([*ROWS[:75], ["about 5", *ROWS[0][1:]], *ROWS[75:]]), "not plain numbers"),
        ("z y x\n" + table([["P", *row[:3]] for row in ROWS], " "), "names 3 columns"),
        (table([[x, y, ""] for x, y, *_ in ROWS]), "fewer than three columns"),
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


def test_whole_millimetres_between_commas(read):
    millimetres = (1000 * POINTS).astype(int)
    assert np.array_equal(read(table(np.hstack([millimetres, COLORS]).astype(str))).points, millimetres)


def test_empty_cells_shift_no_column(read):
    shape = read(table([row if number < 20 else ["", *row[1:]] for number, row in enumerate(ROWS)]))
    assert np.array_equal(shape.points, POINTS[:20])


def test_a_cut_pts_file_is_refused(read):
    with pytest.raises(Unreadable, match="announces 200 points but holds 150"):
        read("200\n" + table(), "scan.pts")

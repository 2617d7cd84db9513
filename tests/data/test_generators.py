import math

import numpy as np
import pytest
import torch

from ssl3d.data import GENERATORS
from ssl3d.data.generators import RandomTensors
from ssl3d.data.generators.composite import ROLES, Composite
from ssl3d.data.generators.curves import FAMILIES, Curves
from ssl3d.data.generators.repeats import Repeats
from ssl3d.data.generators.sweeps import FORMS, sample_by_area


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def shapes(name, count, **settings):
    return GENERATORS.resolve({"name": name, **settings}).batch(count, seeded())


def exact_shapes(name, count, **settings):
    """Before they are normalised and rounded to float16."""
    return GENERATORS.resolve({"name": name, **settings}).draw(RandomTensors(seeded(), (count,)))


def off_curve(family, x, y, a, b, m):
    """Each curve's implicit equation, which is zero on it."""
    r, angle = np.hypot(x, y), np.arctan2(y, x)
    petal = a + b * np.cos(2 * m * angle)
    return {
        "citrus": y**2 - b**2 * (0.25 - x**2) ** 3,
        "m-convexities": r * (1 + b * np.cos(m * angle)) - a,
        "petal": (r - abs(petal)) / 10,
        "lemniscate": r**4 - (x**2 - y**2),
        "egg": ((x + 0.5) ** 2 + y**2) ** 2 - (x + 0.5) ** 3,
        "mouth": y**2 - (1 - x**2) ** 3,
        "astroid": (r**2 - 1) ** 3 + 27 * x**2 * y**2,
    }[family]


def test_simpleshapes_lie_on_their_extruded_curves():
    count, points = 140, 1024
    made = exact_shapes("simpleshape", count, points=points, rotation=False, noise=False)
    # The same draws give each shape's parameters, and the factor by which its curve was scaled.
    rng = RandomTensors(seeded(), (count,))
    curves, cones = Curves.draw(rng), rng.chance(0.5)
    factors = curves.at(rng.uniform(-1, 1, points)).amax((1, 2))
    heights = rng.uniform(0.5, 4)
    classes = GENERATORS.resolve("simpleshape").classes
    assert set(made["label"].tolist()) == set(range(14))
    for shape, label in enumerate(made["label"]):
        family, extrusion = classes[label].rsplit("-", 1)
        assert (extrusion == "cone") == cones[shape]
        x, y, z = made["points"][shape].double().numpy().T
        rise = z / heights[shape].item() + 0.5
        assert -1e-6 < rise.min() < 0.02 and 0.98 < rise.max() < 1 + 1e-6
        scale = factors[shape].item() / (rise.clip(1e-6) if extrusion == "cone" else 1)
        error = off_curve(family, x * scale, y * scale, *(value[shape].item() for value in curves[1:]))
        assert abs(error[rise > 0.02]).max() < 1e-3, family
        if extrusion == "cylinder":
            assert max(x.max(), y.max()) == pytest.approx(1)


def test_curves_are_drawn_whole_and_from_the_thesis_ranges():
    curves = Curves.draw(RandomTensors(seeded(), (7000,)))
    citrus, convex, petal = (Curves(*(v[curves.family == family] for v in curves)) for family in range(3))
    assert set(citrus.b.tolist()) == set(range(1, 14))
    assert set(convex.m.tolist()) == set(range(3, 10))
    assert set(petal.b.tolist()) == set(petal.m.tolist()) == set(range(1, 7))
    for values, bounds in [(convex.a, (0.5, 1.1)), (convex.b, (0.2, 0.9)), (petal.a, (1, 2))]:
        assert (values.min().item(), values.max().item()) == pytest.approx(bounds, abs=0.01)
    one = torch.ones(len(FAMILIES), 1)
    traced = Curves(torch.arange(len(FAMILIES))[:, None], one, one / 2, 3 * one).at(torch.linspace(-1, 1, 99))
    assert torch.allclose(traced[..., 0], traced[..., -1], atol=0.03)
    assert torch.allclose(traced[:, 1], -traced[:, 1].flip(1), atol=1e-5)


def test_rotation_is_rigid_and_noise_is_small():
    plain = exact_shapes("simpleshape", 600, points=64, rotation=False, noise=False)["points"]
    turned = exact_shapes("simpleshape", 600, points=64, noise=False)["points"]
    noisy = exact_shapes("simpleshape", 600, points=64, rotation=False)["points"]
    assert torch.allclose(plain @ plain.mT, turned @ turned.mT, atol=1e-4)
    assert (plain != turned).flatten(1).any(1).float().mean() == pytest.approx(0.8, abs=0.05)
    touched = (plain != noisy).any(2)
    assert touched.any(1).float().mean() == pytest.approx(2 / 3, abs=0.05)
    assert touched[touched.any(1)].float().mean() == pytest.approx(0.55, abs=0.03)
    assert (noisy - plain)[touched].std() == pytest.approx(0.038, abs=0.004)


@pytest.mark.parametrize("name", ["simpleshape", "composite"])
def test_shapes_are_normalised_and_leave_the_global_random_state_alone(name):
    before = torch.get_rng_state()
    made = shapes(name, 64, points=128)
    assert torch.equal(before, torch.get_rng_state())
    assert set(made) == GENERATORS.resolve(name).fields
    points = made["points"].float()
    assert points.mean(1).abs().max() < 1e-3
    assert torch.allclose(points.norm(dim=2).amax(1), torch.ones(64), atol=1e-3)
    restored = points * made["scale"][:, None, None] + made["centre"][:, None]
    assert torch.allclose(restored.float(), exact_shapes(name, 64, points=128)["points"], atol=5e-3)


def test_meshes_are_sampled_by_area():
    x, y = torch.meshgrid(torch.tensor([0, 0.1, 1]), torch.tensor([0, 0.5, 0.6, 1]), indexing="ij")
    square, triangle = torch.stack([x, y, 0 * x]), torch.stack([x, x * y, 0 * x + 1])
    grids = torch.stack([square, square + 5, triangle])[None]
    points, mesh, _ = sample_by_area(grids, torch.tensor([[1, 0, 4]]), 30000, RandomTensors(seeded(), (1,)))
    assert (mesh[0].bincount() / 30000).tolist() == pytest.approx([1 / 3, 0, 2 / 3], abs=0.01)
    assert points[0][:, mesh[0] == 0].mean(1).tolist() == pytest.approx([0.5, 0.5, 0], abs=0.01)
    assert points[0][:, mesh[0] == 0].var(1).tolist() == pytest.approx([1 / 12, 1 / 12, 0], abs=0.003)
    assert points[0][:, mesh[0] == 2].mean(1).tolist() == pytest.approx([2 / 3, 1 / 3, 1], abs=0.01)


SWITCHES = [name for name, field in Composite.model_fields.items() if field.annotation is bool]


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_switch_changes_composites(switch):
    on, off = (shapes("composite", 16, points=32, **{switch: value}) for value in (True, False))
    assert on["points"].isfinite().all() and off["points"].isfinite().all()
    changed = "colors" if switch == "tint" else "points"
    assert not torch.equal(on[changed], off[changed])


@pytest.mark.parametrize(("switch", "share"), [("shells", 0.2), ("openings", 0.15)])
def test_a_hollow_part_has_an_inner_wall_that_faces_its_axis(switch, share):
    settings = dict.fromkeys(SWITCHES, False) | {"max_parts": 1, "points": 1024, switch: True}
    drawn = Composite(name="composite", **settings).draw(RandomTensors(seeded(), (300,)))
    points, normals = drawn["points"], drawn["normals"]()
    is_hollow = ((points * normals)[..., ::2].sum(-1) < -0.1).any(1)
    assert is_hollow.float().mean() == pytest.approx(share, abs=0.05)
    on_axis = points[..., ::2].abs().amax(-1) < 0.2
    has_floor, has_lid = ((on_axis & (side * points[..., 1] > 0)).any(1) for side in (-1, 1))
    assert torch.equal(has_lid, ~is_hollow)
    assert has_floor[is_hollow].tolist() == [switch == "shells"] * is_hollow.sum()


def test_repeated_parts_stand_in_even_rows_or_rings():
    rng, centre = (
        RandomTensors(seeded(), (200,)),
        torch.tensor([[0, 0, 0], [0.9, -1, 0.2]]).expand(200, -1, -1),
    )
    extent = torch.tensor([[1, 0.1, 0.5], [0.1, 1, 0.1]]).expand(200, -1, -1)
    repeats = Repeats.draw(centre, extent, rng.each(2))
    part, facing = torch.ones(200, 100, dtype=torch.long), centre[:, 1, :, None].expand(-1, -1, 100)
    points, normals = repeats.spread(facing, lambda: facing, part, rng)
    assert (repeats.count[:, 0] == 1).all() and set(repeats.count[:, 1].tolist()) == {1, 3, 4, 5, 6}
    for shape, count in enumerate(repeats.count[:, 1].tolist()):
        places = points[shape].unique(dim=1)
        assert places.shape[1] == count
        if repeats.turn[shape, 1]:
            assert places[::2].mean(1).abs().max() < 1e-5 and torch.equal(points[shape], normals()[shape])
        elif count > 1:
            torch.testing.assert_close(places[0], torch.linspace(-0.9, 0.9, count))


def test_without_variety_composites_are_boxes_and_cylinders():
    settings = dict.fromkeys(SWITCHES, False) | {"max_parts": 1, "points": 1024}
    classes = Composite(name="composite", **settings).classes
    assert classes == ["box", "cylinder"]
    made = exact_shapes("composite", 8, **settings)
    for (x, y, z), label in zip(made["points"].mT, made["label"], strict=True):
        across = torch.maximum(x.abs(), z.abs()) if classes[label] == "box" else x.hypot(z)
        assert torch.allclose(torch.maximum(across, y.abs()), torch.ones(1), atol=1 - math.cos(0.07))
        assert (y.abs() > 0.9999).float().mean() == pytest.approx(1 / 3, abs=0.06)


def test_composite_labels_and_colours_follow_the_geometry():
    generator = GENERATORS.resolve("composite")
    made = exact_shapes("composite", 100, points=256, tint=False)
    assert set(made["label"].tolist()) == set(range(len(FORMS)))
    for parts, colours, label in zip(made["parts"], made["colors"], made["label"], strict=True):
        own = generator.class_parts[label]
        assert set(parts.tolist()) <= set(own)
        assert colours[parts == own[0]].unique(dim=0).tolist() == [
            list(FORMS[generator.classes[label]].colour)
        ]
    role, height = made["parts"] % len(ROLES), made["points"][..., 1]
    assert (height[role == ROLES.index("above")] > 0).float().mean() > 0.95
    assert (height[role == ROLES.index("below")] < 0).float().mean() > 0.95

"""glTF scenes, and STEP models by way of them."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.polygons import with_polygons
from ssl3d.data.readers.shape import Shape, check_count, color_bytes

_TO_GLB = "import sys, cascadio; cascadio.step_to_glb(*sys.argv[1:], tol_angular=0.2, tol_relative=True)"


def read_gltf(path: Path) -> Shape:
    """Return all of a scene's meshes, or else its points, where the scene places them."""
    import trimesh

    scene = trimesh.load_scene(path, process=False)
    placed = [(pose, scene.geometry[name]) for pose, name in map(scene.graph.get, scene.graph.nodes_geometry)]
    kind = (
        trimesh.Trimesh
        if any(isinstance(part, trimesh.Trimesh) for _, part in placed)
        else trimesh.PointCloud
    )
    placed = [(pose, part) for pose, part in placed if isinstance(part, kind)]
    check_count(
        sum(max(len(part.vertices), len(getattr(part, "faces", ()))) for _, part in placed), "points or faces"
    )
    if not placed or not all(part.vertices.any() for _, part in placed):
        raise BadInput(
            "it holds no points, or compressed ones; export it without Draco or meshopt compression"
        )
    starts = np.cumsum([0] + [len(part.vertices) for _, part in placed])
    shape = Shape(np.concatenate([trimesh.transform_points(part.vertices, pose) for pose, part in placed]))
    if kind is trimesh.Trimesh:  # A mirrored part is wound the other way.
        faces = [part.faces[:, :: -1 if np.linalg.det(pose) < 0 else 1] for pose, part in placed]
        corners = np.concatenate([own + start for own, start in zip(faces, starts, strict=False)])
        shape = with_polygons(shape, corners.ravel(), np.full(len(corners), 3))
    if all(part.visual.kind is None for _, part in placed):
        return shape

    def texture(corners: np.ndarray, weights: np.ndarray) -> np.ndarray:
        owners, colors = (
            starts.searchsorted(corners[:, 0], "right") - 1,
            np.empty((len(corners), 3), np.uint8),
        )
        for owner in np.unique(owners):
            rows = owners == owner
            colors[rows] = _paint(
                placed[owner][1].visual, corners[rows] - starts[owner], weights[rows]
            ).round()
        return colors

    vertices = np.arange(len(shape.points))[:, None]
    return replace(shape, colors=texture(vertices, np.ones(vertices.shape)), texture=texture)


def _paint(visual: Any, corners: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return colours (n, 3): the product of the material's, its texture's and the vertices'."""
    colors, material = np.full((len(corners), 3), 255.0), getattr(visual, "material", None)
    own = (
        visual.vertex_colors
        if visual.kind == "vertex"
        else getattr(visual, "vertex_attributes", {}).get("color")
    )
    if (own := color_bytes(own)) is not None:
        colors = np.einsum("nc,ncd->nd", weights, own[corners][..., :3])
    if material and material.baseColorFactor is not None:
        colors *= material.baseColorFactor[:3] / 255
    if material and material.baseColorTexture and visual.uv is not None:
        image = np.asarray(material.baseColorTexture.convert("RGB"))
        u, v = np.einsum("nc,ncd->dn", weights, visual.uv[corners])
        places = np.stack([1 - v, u]) * (1 - 1e-9) % 1  # The image repeats beyond its edges.
        colors *= image[tuple((places.T * image.shape[:2]).astype(int).T)] / 255
    return colors


def read_step(path: Path) -> Shape:
    """Return the model in millimetres. OpenCASCADE runs apart, since a damaged file can crash it."""
    with tempfile.TemporaryDirectory() as folder:
        scene = Path(folder, "model.glb")
        meshing = subprocess.run([sys.executable, "-P", "-c", _TO_GLB, path, scene], capture_output=True)
        if meshing.returncode or not scene.exists():
            raise BadInput("OpenCASCADE finds no surface in it; export it again as a solid or as surfaces")
        shape = read_gltf(scene)
    return replace(shape, points=shape.points * 1000)

"""glTF scenes, and STEP models, which are converted to glTF first."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.checks import check_count, color_bytes
from ssl3d.data.shapes.polygons import with_polygons
from ssl3d.data.shapes.shape import Shape

_TO_GLB = "import sys, cascadio; cascadio.step_to_glb(*sys.argv[1:], tol_angular=0.2, tol_relative=True)"


def read_gltf(path: Path) -> Shape:
    """Return all of a scene's meshes, or else its points, where the scene places them."""
    import trimesh
    from trimesh.exchange.gltf import load_glb, load_gltf

    with path.open("rb") as file:
        load: Any = load_glb if path.suffix.lower() == ".glb" else load_gltf
        loaded = load(file, resolver=trimesh.resolvers.FilePathResolver(str(path)))
    for own in loaded["geometry"].values():  # trimesh would keep the low byte of Blender's 16-bit colours.
        own["vertex_colors"] = color_bytes(own.get("vertex_colors"))
    scene = trimesh.load_scene(loaded)
    placed = [(pose, scene.geometry[name]) for pose, name in map(scene.graph.get, scene.graph.nodes_geometry)]
    meshes = [(pose, part) for pose, part in placed if isinstance(part, trimesh.Trimesh)]
    placed = meshes or [(pose, part) for pose, part in placed if isinstance(part, trimesh.PointCloud)]
    check_count(sum(len(part.vertices) for _, part in placed), "points")
    check_count(sum(len(part.faces) for _, part in meshes), "faces")
    if not placed or not all(part.vertices.any() for _, part in placed):
        raise BadInput("it holds no points, or compressed ones; export it without Draco or meshopt")
    starts = np.cumsum([0] + [len(part.vertices) for _, part in placed])
    shape = Shape(np.concatenate([trimesh.transform_points(part.vertices, pose) for pose, part in placed]))
    if meshes:  # A mirrored part is wound the other way.
        faces = [part.faces[:, :: -1 if np.linalg.det(pose) < 0 else 1] for pose, part in meshes]
        corners = np.concatenate([own + start for own, start in zip(faces, starts, strict=False)])
        shape = with_polygons(shape, corners)
    if not any(own["vertex_colors"] is not None or own.get("visual") for own in loaded["geometry"].values()):
        return shape

    def texture(corners: np.ndarray, weights: np.ndarray) -> np.ndarray:
        owners, colors = starts.searchsorted(corners[:, 0], "right") - 1, np.empty((len(corners), 3))
        for owner in np.unique(owners):
            rows = owners == owner
            colors[rows] = _paint(placed[owner][1].visual, corners[rows] - starts[owner], weights[rows])
        return colors.round().astype(np.uint8)

    vertices = np.arange(len(shape.points))[:, None]
    return replace(shape, colors=texture(vertices, np.ones(vertices.shape)), texture=texture)


def _paint(visual: Any, corners: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return colours (n, 3), which multiply those of the material, its texture and the vertices."""
    colors, material = np.full((len(corners), 3), 255.0), getattr(visual, "material", None)
    own = getattr(visual, "vertex_attributes", {}).get("color")
    own = color_bytes(visual.vertex_colors if visual.kind == "vertex" else own)
    if own is not None and len(own):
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
    """Return the model in millimetres. OpenCASCADE gets its own process, as a damaged file can crash it."""
    with tempfile.TemporaryDirectory() as folder:
        scene = Path(folder, "model.glb")
        meshing = subprocess.run([sys.executable, "-P", "-c", _TO_GLB, path, scene], capture_output=True)
        if meshing.returncode or not scene.exists():
            raise BadInput("OpenCASCADE finds no surface in it; export it again as a solid or as surfaces")
        shape = read_gltf(scene)
    return replace(shape, points=shape.points * 1000)

"""A smooth, closed surface for each structure, in DICOM's patient coordinates: LPS millimetres."""

from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from nibabel.affines import apply_affine
from numpy.typing import NDArray
from scipy import sparse
from skimage.measure import marching_cubes

from ..common.atomic import replacing
from ..volumes.geometry import LPS_TO_RAS
from .segments import box_corner
from .structures import Labelled, Structure

_LEVEL = 0.49
"""The mask's value at the surface. At one half, the surface would touch itself where voxels share only an edge."""
_SMOOTHING_STEPS = 30
_FARTHEST_MOVE = 0.45
"""How far smoothing may move a vertex along an axis, in voxels. It keeps thin structures from collapsing."""
_STL_HEADER = b"vista3d-trt. SPACE=LPS".ljust(80)  # 3D Slicer reads the frame from there.


def write_meshes(scan: Labelled, scene_path: Path, *stl_paths: Path) -> None:
    """Write a binary STL file for each structure, and one GLB file that has them all with names and colours."""
    scene: Any = trimesh.Scene()
    for structure, path in zip(scan.structures, stl_paths, strict=True):
        mesh = surface(structure, scan.volume.affine)
        _write(_STL_HEADER + mesh.export(file_type="stl")[len(_STL_HEADER) :], path)
        material = trimesh.visual.material.PBRMaterial(
            structure.name, baseColorFactor=[*structure.colour, 255], metallicFactor=0.0, roughnessFactor=0.7
        )
        mesh.visual = trimesh.visual.TextureVisuals(material=material)
        scene.add_geometry(mesh, geom_name=structure.name)
    _write(scene.export(file_type="glb", include_normals=True), scene_path)


def surface(structure: Structure, affine: NDArray[np.float64]) -> Any:
    """A structure's surface as a `trimesh.Trimesh` whose triangles face outward. `affine` leads to RAS millimetres."""
    # The padding closes a structure that the scan's edge cuts off.
    vertices, faces, _, _ = marching_cubes(np.pad(structure.mask, 1), _LEVEL, gradient_direction="ascent")
    mesh = trimesh.Trimesh(vertices, faces, process=False)
    # The matrix that averages each vertex's neighbours.
    neighbours = sparse.csr_array(mesh.edges_sparse, dtype=np.float64)
    averaging = sparse.diags_array(1 / neighbours.sum(axis=1)) @ neighbours
    trimesh.smoothing.filter_taubin(mesh, lamb=0.5, nu=0.53, iterations=_SMOOTHING_STEPS, laplacian_operator=averaging)
    smoothed = np.clip(mesh.vertices, vertices - _FARTHEST_MOVE, vertices + _FARTHEST_MOVE)

    to_lps = LPS_TO_RAS @ affine
    if np.linalg.det(to_lps) < 0:  # A mirroring turns the triangles inside out.
        faces = faces[:, ::-1]
    return trimesh.Trimesh(apply_affine(to_lps, smoothed - 1 + box_corner(structure.box)), faces, process=False)


def _write(content: bytes, path: Path) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)

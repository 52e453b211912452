"""Times one peer on one case, in the peer's own interpreter, where diffho is not installed.

`peers.py` runs it. The folder holds `case.json`, `image.npy` and `data.npy` in diffho's
conventions, and receives `PEER.json` with seconds and `PEER.npy` with its reconstruction.
Only RTK is told the detector's offsets, since only its values are compared.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

Work = dict[str, Callable[[], Any]]


def angles(case: SimpleNamespace) -> np.ndarray:
    return 2 * np.pi * np.arange(case.views) / case.views


def rtk_work(case: SimpleNamespace, image: np.ndarray, data: np.ndarray) -> Work:
    import itk
    from itk import RTK as rtk

    kind = itk.Image[itk.F, 3]
    geometry = rtk.ThreeDCircularProjectionGeometry.New()
    for angle in np.degrees(angles(case)):
        geometry.AddProjection(case.source_to_isocenter, case.source_to_detector, float(angle))

    def placed(array: np.ndarray, pitch: float, shift: tuple[float, ...] = (0, 0, 0)) -> Any:
        result = itk.image_from_array(np.ascontiguousarray(array))
        result.SetSpacing([pitch] * 3)
        sizes = array.shape[::-1]
        result.SetOrigin([(s - (n - 1) / 2) * pitch for s, n in zip(shift, sizes, strict=True)])
        return result

    def as_volume(array: np.ndarray) -> Any:
        return placed(array.swapaxes(0, 1), case.pixel_size)

    def as_stack(array: np.ndarray) -> Any:
        return placed(array, case.bin_size, (case.offset, case.row_offset, 0))

    def run(step: Any, zero: Any, source: Any) -> np.ndarray:
        step.SetInput(0, zero)
        step.SetInput(1, source)
        step.SetGeometry(geometry)
        step.Update()
        return itk.array_from_image(step.GetOutput())

    # A fan beam is a thin cone beam. RTK interpolates between centres only, so it needs two
    # rows to reconstruct from and two slices to project.
    rows, slab = data, image
    if image.ndim == 2:
        image, data = image[None], data[:, None]
        rows, slab = data.repeat(2, 1), image.repeat(2, 0)
    stack, two_rows, volume = as_stack(data), as_stack(rows), as_volume(slab)
    if rows is not data:
        # Rows off the mid-plane would be given a smaller cosine weight.
        two_rows.SetSpacing([case.bin_size, 0.01, 1.0])
        two_rows.SetOrigin([stack.GetOrigin()[0], -0.005, 0.0])

    def reconstruct() -> np.ndarray:
        step = rtk.FDKConeBeamReconstructionFilter[kind, kind, itk.F].New()
        step.SetProjectionSubsetSize(16)
        return run(step, as_volume(np.zeros_like(image)), two_rows).swapaxes(0, 1)

    def project() -> np.ndarray:
        step = rtk.JosephForwardProjectionImageFilter[kind, kind].New()
        return run(step, as_stack(np.zeros_like(data)), volume)

    def transpose() -> np.ndarray:
        step = rtk.JosephBackProjectionImageFilter[kind, kind].New()
        return run(step, as_volume(np.zeros_like(slab)), stack).swapaxes(0, 1)

    return {
        "reconstruct": reconstruct,
        "project": project,
        "project_transpose": transpose,
    }


def astra_work(case: SimpleNamespace, image: np.ndarray, data: np.ndarray) -> Work:
    """ASTRA's CPU projectors, and ODL's FBP on them. It has nothing in 3-D for a CPU."""
    if image.ndim == 3:
        return {}
    import astra
    import odl
    from odl.applications import tomo

    half = case.pixels * case.pixel_size / 2
    behind = case.source_to_detector - case.source_to_isocenter
    volume = astra.create_vol_geom(case.pixels, case.pixels, -half, half, -half, half)
    scan = astra.create_proj_geom(
        "fanflat", case.bin_size, case.bins, angles(case), case.source_to_isocenter, behind
    )
    projector = astra.create_projector("line_fanflat", scan, volume)

    def kept(identifier: int, array: np.ndarray) -> np.ndarray:
        astra.data2d.delete(identifier)
        return array

    space = odl.uniform_discr([-half] * 2, [half] * 2, image.shape, dtype="float32")
    step, width = 2 * np.pi / case.views, case.bins * case.bin_size
    geometry = tomo.FanBeamGeometry(
        odl.uniform_partition(-step / 2, 2 * np.pi - step / 2, case.views),
        odl.uniform_partition(-width / 2, width / 2, case.bins),
        case.source_to_isocenter,
        behind,
    )
    fbp = tomo.fbp_op(tomo.RayTransform(space, geometry, impl="astra_cpu"))
    return {
        "reconstruct": lambda: fbp(data).asarray().T[::-1],
        "project": lambda: kept(*astra.create_sino(image, projector)),
        "project_transpose": lambda: kept(*astra.create_backprojection(data, projector)),
    }


def mbirjax_work(case: SimpleNamespace, image: np.ndarray, data: np.ndarray) -> Work:
    """Its default of skipping voxels outside the inscribed cylinder is kept, in its favour."""
    import mbirjax

    if image.ndim == 2:
        image, data = image[None], data[:, None]
    volume = np.ascontiguousarray(image.transpose(1, 2, 0))
    model = mbirjax.ConeBeamModel(
        data.shape, angles(case), case.source_to_detector, case.source_to_isocenter
    )
    model.set_params(verbose=0, delta_det_channel=case.bin_size, delta_det_row=case.bin_size)
    model.set_params(delta_voxel=case.pixel_size, recon_shape=volume.shape)
    return {
        "reconstruct": lambda: model.fdk_recon(data).transpose(2, 0, 1),
        "project": lambda: model.forward_project(volume),
        "project_transpose": lambda: model.back_project(data).transpose(2, 0, 1),
    }


PEERS = {"rtk": rtk_work, "astra": astra_work, "mbirjax": mbirjax_work}


def fastest(function: Callable[[], Any], least: int = 1, budget: float = 3.0) -> tuple[float, Any]:
    """The shortest of `least` calls, or as many as take `budget` seconds, and the last result."""
    times: list[float] = []
    while len(times) < least or (sum(times) < budget and len(times) < 100):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def main(peer: str, folder: Path, skipped: list[str]) -> None:
    case = SimpleNamespace(**json.loads((folder / "case.json").read_text()))
    offered = PEERS[peer](case, np.load(folder / "image.npy"), np.load(folder / "data.npy"))
    seconds = {}
    for work in (work for work in offered if work not in skipped):
        # The first call compiles in mbirjax.
        seconds[work], result = fastest(offered[work], least=2 if peer == "mbirjax" else 1)
        if work == "reconstruct":
            np.save(folder / f"{peer}.npy", result)
    (folder / f"{peer}.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])

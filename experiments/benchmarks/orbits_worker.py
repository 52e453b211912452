"""Times one peer on a tilted orbit or a helix, in the peer's own interpreter.

`orbits.py` runs it. The folder holds `case.json`, `image.npy`, `data.npy` and the scanner as
diffho wrote it for RTK, and receives `PEER.json` with seconds and `PEER.npy` with the first result.
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from peers_worker import fastest

Timings = dict[str, tuple[float, Any]]


def rtk_times(case: SimpleNamespace, image: np.ndarray, data: np.ndarray) -> Timings:
    import itk
    from itk import RTK as rtk

    kind, geometry = itk.Image[itk.F, 3], rtk.read_geometry(case.geometry_file)

    def centred(array: np.ndarray, pitches: list[float]) -> Any:
        result = itk.image_from_array(np.ascontiguousarray(array))
        result.SetSpacing(pitches)
        result.SetOrigin((-(np.array(array.shape[::-1]) - 1) / 2 * pitches).tolist())
        return result

    def volume(array: np.ndarray) -> Any:
        return centred(array.swapaxes(0, 1), [case.pixel_size] * 3)

    def stack(array: np.ndarray) -> Any:
        return centred(array, [case.bin_size, case.row_size, 1.0])

    def run(method: Any, zero: Any, source: Any) -> np.ndarray:
        step = method[kind, kind].New()
        step.SetInput(0, zero)
        step.SetInput(1, source)
        step.SetGeometry(geometry)
        step.Update()
        return itk.array_from_image(step.GetOutput())

    forward, back = rtk.JosephForwardProjectionImageFilter, rtk.JosephBackProjectionImageFilter
    voxels, views = volume(image), stack(data)
    return {
        "projection": fastest(lambda: run(forward, stack(np.zeros_like(data)), voxels)),
        "its transpose": fastest(lambda: run(back, volume(np.zeros_like(image)), views)),
    }


def mbirjax_times(case: SimpleNamespace, image: np.ndarray, data: np.ndarray) -> Timings:
    """FDK with one weight for each slice. It skips the voxels outside the inscribed cylinder."""
    import mbirjax

    angles = 2 * np.pi * np.arange(len(data)) / case.views_per_turn
    model = mbirjax.ConeBeamModel(
        data.shape,
        angles,
        case.source_to_detector,
        case.source_to_isocenter,
        helical_z_shifts=case.table_feed * (angles - angles.mean()) / (2 * np.pi),
        use_curved_detector=True,
    )
    model.set_params(verbose=0, delta_det_channel=case.bin_size, delta_det_row=case.row_size)
    model.set_params(delta_voxel=case.pixel_size, recon_shape=image.transpose(1, 2, 0).shape)
    return {"whole": fastest(lambda: np.asarray(model.fdk_recon(data)).transpose(2, 0, 1), least=2)}


def xcist_times(case: SimpleNamespace, image: np.ndarray, data: np.ndarray) -> Timings:
    """Its rebinning and filter are Python loops, so its compiled backprojection is timed too."""
    from gecatsim.reconstruction.pyfiles import helical_equiAngle as helical

    library, inside = helical.load_C_recon_lib(), []

    def backproject(pointer: Any) -> None:
        inside.append(-time.perf_counter())
        library.fbp(pointer)
        inside[-1] += time.perf_counter()

    helical.load_C_recon_lib = lambda: SimpleNamespace(fbp=backproject)
    scanner = {"sid": case.source_to_isocenter, "sdd": case.source_to_detector}
    scanner |= {"detectorRowCount": data.shape[1], "detectorColCount": data.shape[2]}
    scanner |= {"detectorRowSize": case.row_size, "detectorColSize": case.bin_size}
    protocol = {"viewsPerRotation": case.views_per_turn, "viewCount": len(data), "startAngle": 0}
    protocol |= {"tableSpeed": case.table_feed, "rotationTime": 1, "rotationDirection": 1}
    recon = {"imageSize": image.shape[1], "fov": image.shape[1] * case.pixel_size}
    recon |= {"sliceCount": len(image), "sliceThickness": case.pixel_size, "kernelType": "R-L"}
    settings = SimpleNamespace(
        scanner=SimpleNamespace(**scanner, detectorColOffset=0, detectorRowOffset=0),
        protocol=SimpleNamespace(**protocol),
        recon=SimpleNamespace(**recon, centerOffset=[0, 0, 0], printReconParameters=False),
    )
    whole = fastest(lambda: helical.helical_equiAngle(settings, data).transpose(2, 0, 1))
    return {"whole": whole, "backprojection alone": (min(inside), None)}


PEERS = {"rtk": rtk_times, "mbirjax": mbirjax_times, "xcist": xcist_times}


def main(peer: str, folder: Path) -> None:
    case = SimpleNamespace(**json.loads((folder / "case.json").read_text()))
    times = PEERS[peer](case, np.load(folder / "image.npy"), np.load(folder / "data.npy"))
    np.save(folder / f"{peer}.npy", next(iter(times.values()))[1])
    (folder / f"{peer}.json").write_text(json.dumps({k: time for k, (time, _) in times.items()}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

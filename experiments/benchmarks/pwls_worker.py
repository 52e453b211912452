"""RTK's conjugate gradients on one weighted, penalised problem, in RTK's own interpreter.

`pwls.py` runs it. The folder holds `case.json`, `data.npy` and `weights.npy` in diffho's
conventions, and receives `rtk.npz` with the image after each step and the seconds until then.
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import itk
import numpy as np
from itk import RTK as rtk


def centred(array: np.ndarray, pitch: float) -> Any:
    image = itk.image_from_array(np.ascontiguousarray(array, np.float32))
    image.SetSpacing([pitch] * 3)
    image.SetOrigin([-(n - 1) / 2 * pitch for n in array.shape[::-1]])
    return image


def main(folder: Path) -> None:
    case = SimpleNamespace(**json.loads((folder / "case.json").read_text()))
    data, weights = (np.load(folder / f"{name}.npy") for name in ("data", "weights"))
    geometry = rtk.ThreeDCircularProjectionGeometry.New()
    for angle in np.arange(len(data)) * 360 / len(data):
        geometry.AddProjection(case.source_to_isocenter, case.source_to_detector, float(angle))
    solver = rtk.ConjugateGradientConeBeamReconstructionFilter[(itk.Image[itk.F, 3],) * 3].New()
    solver.SetInputVolume(centred(np.zeros((case.side,) * 3), case.pixel_size))
    solver.SetInputProjectionStack(centred(data, case.bin_size))
    solver.SetInputWeights(centred(weights, case.bin_size))
    solver.SetGeometry(geometry)
    # RTK's default backprojector is not its projector's transpose, and solves another problem.
    solver.SetForwardProjectionFilter(solver.ForwardProjectionType_FP_JOSEPH)
    solver.SetBackProjectionFilter(solver.BackProjectionType_BP_JOSEPH)
    solver.SetDisableDisplacedDetectorFilter(True)
    # Its differences are divided by the voxel size.
    solver.SetGamma(case.strength * case.pixel_size**2)
    solver.SetNumberOfIterations(case.steps)
    images, laps, start = [], [], time.perf_counter()

    def record() -> None:
        nonlocal start
        laps.append(time.perf_counter() - start)
        images.append(np.array(itk.GetArrayViewFromImage(solver.GetOutput(), update=False)))
        start = time.perf_counter()

    solver.AddObserver(itk.IterationEvent(), record)
    start = time.perf_counter()
    solver.Update()
    np.savez(folder / "rtk.npz", images=np.swapaxes(images, 1, 2), seconds=np.cumsum(laps))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

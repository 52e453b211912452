"""Scans a water cylinder in XCIST, in XCIST's own interpreter, where diffho is not installed.

`xcist.py` runs it. The folder holds `case.json` and receives `xcist.npz`. In its sinograms and
images the first scan has no noise.
"""

import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import gecatsim
import numpy as np
from gecatsim.pyfiles.GetMu import GetMu
from gecatsim.reconstruction.pyfiles import recon

PHANTOM = """materialList = {{'water'}};
object.center(1,:) = [0.0 0.0 0.0];
object.half_axes(1,:) = [{radius:f} {radius:f} 50.0];
object.euler_angs(1,:) = [0.0 0.0 0.0];
object.density(1) = 1.0;
object.type(1) = 2;
object.material(1) = 1;
object.axial_lims(1,:) = [0 0];
object.shape(1) = 0;
object.clip{{1}} = [];
"""


def scanner(case: SimpleNamespace, folder: Path) -> gecatsim.CatSim:
    (folder / "water.ppm").write_text(PHANTOM.format(radius=case.diameter / 2))
    ct = gecatsim.CatSim()
    ct.resultsName = str(folder / "scan")
    vars(ct.phantom).update(
        callback="Phantom_Analytic",
        projectorCallback="C_Projector_Analytic",
        projectorNumThreads=1,
        filename=str(folder / "water.ppm"),
    )
    vars(ct.scanner).update(
        sid=case.source_to_isocenter,
        sdd=case.source_to_detector,
        detectorColCount=case.bins,
        detectorColSize=case.bin_size,
        detectorColOffset=0.0,
        detectorRowCount=1,
        detectorRowsPerMod=1,
        detectorRowSize=case.row_size,
        # Unlike a flat filter at the tube, this one is equally thick for every ray.
        detectorPrefilter=["al", 3.0],
        eNoise=case.electronic_noise * ct.scanner.detectionGain,
    )
    vars(ct.protocol).update(
        viewsPerRotation=case.views,
        viewCount=case.views,
        stopViewId=case.views - 1,
        mA=case.mas / ct.protocol.rotationTime,
        spectrumFilename="tungsten_tar7.0_120_filt.dat",
        bowtie="",
        flatFilter=[],
    )
    vars(ct.physics).update(
        energyCount=24,
        colSampleCount=1,
        rowSampleCount=1,
        srcXSampleCount=1,
        srcYSampleCount=1,
        viewSampleCount=1,
        callback_post_log="Prep_BHC_Accurate",
        EffectiveMu=float(np.ravel(GetMu("water", 70.0))[0]),
        BHC_poly_order=5,
        BHC_max_length_mm=10 * math.ceil(case.diameter / 10 + 2),
        BHC_length_step_mm=10,
    )
    vars(ct.recon).update(fov=case.pixels * case.pixel_size, imageSize=case.pixels, unit="/mm")
    return ct


def main(folder: Path) -> None:
    case = SimpleNamespace(**json.loads((folder / "case.json").read_text()))
    ct = scanner(case, folder)
    blank = ct.air_scan()
    energies = np.array(blank.sim.Evec)
    detected = np.array(blank.detFlux * blank.sim.Wvec).mean(0)
    ct.offset_scan()
    sinograms, images = [], {kernel: [] for kernel in case.kernels}
    for scan in range(1 + case.scans):
        ct.physics.enableQuantumNoise = ct.physics.enableElectronicNoise = int(scan > 0)
        ct.phantom_scan()
        settings = ct.prep_view()
        sinograms.append(recon.load_prep(settings)[:, 0])
        for kernel, stack in images.items():
            settings.recon.kernelType = kernel
            stack.append(recon.recon_direct(settings)[..., 0])
    np.savez(
        folder / "xcist.npz", energies=energies, detected=detected, sinograms=sinograms, **images
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))

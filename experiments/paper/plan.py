"""The paper's settings, and a small version of them."""

import dataclasses

import numpy as np

import diffho as dh

CUTOFF = "reconstruction.filter.cutoff"
# So wide a Hann window is the plain ramp to 1e-11, and it shares the other widths' compiled code.
RAMP = 1e6
TASKS = {"microcalcification": dh.presets.microcalcification, "Rayleigh": dh.presets.rayleigh}
DIAMETER = 0.08  # of the microcalcification, in mm
NUM_CHANNELS, CHANNEL_SCALE = 50, 7


@dataclasses.dataclass(frozen=True)
class Plan:
    """Positions are x = y, in mm. Numbers of images count both classes together."""

    cutoffs: tuple[float, ...] = (
        0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.825, 0.875, 1.0, 1.25, 1.5, 2.0, RAMP,
    )  # fmt: skip
    positions: tuple[int, ...] = (0, 20, 40)
    # Where the signal lies in the figures that show only one position.
    position: int = 20
    # Covariances are found at these ROI sizes and cropped. The last is the ROI rule's limit.
    frames: tuple[int, ...] = (22, 40)
    # (views, ROI size) of the curves without the rule. 46 pixels span 1.5 cm.
    fixed: tuple[tuple[int, int], ...] = ((50, 14), (100, 14), (50, 46))
    channel_cutoffs: tuple[float, ...] = (0.125, 0.25, 0.375, 0.5, 1.0, 1.5, 2.0, RAMP)
    channel_counts: tuple[int, ...] = (1, 2, 3, 5, 10, 15, 20, 30, 40, 50, 60, 80)
    channel_scales: tuple[int, ...] = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20)
    known_images: tuple[int, ...] = (300, 700)
    trained_images: tuple[int, ...] = (1000, 2000, 3000)
    resamples: int = 1000

    def study(self, task: str, cutoff: float, position: int | None = None) -> dh.Study:
        place = np.full(2, self.position if position is None else position, float)
        return TASKS[task]().replace({"task.position": place, CUTOFF: cutoff})

    def roi_size(self, study: dh.Study) -> int:
        return dh.with_roi_rule(study, max_size=self.frames[-1]).grid.shape[0]

    def wide(self, study: dh.Study) -> dh.Study:
        """`study` on the pixels from which the ROI rule chooses."""
        return study.replace({"roi.size": self.frames[-1] + 4})


QUICK = Plan(
    cutoffs=(0.375, 0.5, 1.0),
    positions=(20,),
    frames=(8,),
    fixed=((50, 8),),
    channel_cutoffs=(0.5, 1.0),
    channel_counts=(2, 10, 50, 80),
    channel_scales=(3, 7, 12),
    known_images=(150, 400),
    trained_images=(200, 400),
    resamples=50,
)


def middle(size: int, frame: int) -> slice:
    """The pixels of an ROI within a larger one. Even sizes share a centre."""
    return slice((frame - size) // 2, (frame + size) // 2)


def cropped(images: np.ndarray, size: int) -> np.ndarray:
    kept = middle(size, images.shape[-1])
    return images[..., kept, kept]

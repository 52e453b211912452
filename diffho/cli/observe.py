"""The command that estimates detectability from a user's own images."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import diffho as dh

from .commands import AsJson, Plot
from .console import check_plot, output, print_json, save_plot

if TYPE_CHECKING:
    from ..io import Images
    from ..observers import AbstractChannels

ImageFiles = Annotated[
    list[Path], typer.Option(metavar="PATH", help="An image file or a folder. May be repeated.")
]
SeriesOfClass = Annotated[
    list[str] | None, typer.Option(help="A DICOM series of this class. May be repeated.")
]
Point = tuple[float, float] | None
Method = Literal["unbiased", "holdout", "resubstitution"]
Channels = Literal["laguerre-gauss", "gabor", "dense-dog", "sparse-dog", "none"]

# The default width of the Laguerre-Gauss envelope, as a fraction of the ROI's side.
FWHM_PER_SIDE = 0.25


def _pitch(present: "Images", absent: "Images") -> tuple[float, ...] | None:
    """The pixel size in mm that both sets share, if they state one."""
    import numpy as np

    if present.shape[1:] != absent.shape[1:]:
        raise ValueError(
            f"--present has images of shape {present.shape[1:]} and --absent {absent.shape[1:]}."
        )
    stated = [images.spacing[:2] for images in (present, absent) if images.spacing is not None]
    if stated and not np.allclose(stated[0], stated[-1], rtol=1e-3):
        raise ValueError(f"--present has pixels of {stated[0]} mm and --absent of {stated[1]} mm.")
    return stated[0] if stated else None


def _for_each_class(option: str, given: list[str] | None) -> list[list[str]]:
    """One value serves both classes, and two serve one each."""
    if given and len(given) > 2:
        cure = "use --present-series and --absent-series" if option == "--series" else "join them"
        raise ValueError(
            f"{option} is given {len(given)} times. Give it once for both classes, or once for "
            f"each. To put several in one class, {cure}."
        )
    return [given[:1], given[-1:]] if given else [[], []]


def _pixel_at(
    center_mm: tuple[float, float], present: "Images", absent: "Images"
) -> tuple[float, float]:
    """The pixel that lies at `center_mm` in both sets."""
    import numpy as np

    first, second = (
        images.to_pixels(
            center_mm, relative_to="file" if images.origin or images.misplaced else "middle"
        )
        for images in (present, absent)
    )
    aligned = np.allclose(present.direction[:, :2], absent.direction[:, :2], atol=1e-3)
    if not (aligned and np.allclose(first, second, rtol=0, atol=0.05)):
        raise ValueError(
            "--present and --absent have different origins or orientations: --center-mm is at "
            f"pixel ({first[0]:.1f}, {first[1]:.1f}) in one and ({second[0]:.1f}, {second[1]:.1f}) "
            "in the other. If their pixels do correspond, give --center in pixels."
        )
    return first


def _channels(kind: Channels, count: int, fwhm: Any, pitch: float) -> "AbstractChannels | None":
    if kind == "laguerre-gauss":
        return dh.LaguerreGauss(count, fwhm)
    standard = {
        "gabor": dh.Gabor.standard,
        "dense-dog": dh.DifferenceOfGaussians.dense,
        "sparse-dog": dh.DifferenceOfGaussians.sparse,
    }
    return None if kind == "none" else standard[kind](pitch)


def observe(
    present: ImageFiles,
    absent: ImageFiles,
    center: Annotated[
        Point,
        typer.Option(metavar="X Y", help="The signal's column and row, from 0; else the middle."),
    ] = None,
    center_mm: Annotated[
        Point,
        typer.Option(
            metavar="X Y",
            help="Its place in the files' coordinates, or from their middle if they have none.",
        ),
    ] = None,
    size: Annotated[int | None, typer.Option(help="Pixels a side of the ROI; else all.")] = None,
    channels: Annotated[Channels, typer.Option(help="The observer's channels.")] = "laguerre-gauss",
    count: Annotated[int, typer.Option(help="Laguerre-Gauss channels.")] = 5,
    fwhm: Annotated[
        float | None, typer.Option(help="Their width in pixels; else a quarter of --size.")
    ] = None,
    fwhm_mm: Annotated[float | None, typer.Option(help="Their width in mm.")] = None,
    method: Annotated[
        Method, typer.Option(help="holdout is biased low, resubstitution high.")
    ] = "unbiased",
    confidence: Annotated[float, typer.Option(help="Of the intervals.")] = 0.95,
    step: Annotated[int, typer.Option(help="Keep every n-th slice: neighbours share noise.")] = 1,
    series: Annotated[
        list[str] | None, typer.Option(help="The DICOM series of both, or of each in turn.")
    ] = None,
    present_series: SeriesOfClass = None,
    absent_series: SeriesOfClass = None,
    mixed_scans: Annotated[
        bool, typer.Option("--mixed-scans", help="Allow mixed kernels, kVp, slices or doses.")
    ] = False,
    key: Annotated[
        list[str] | None, typer.Option(help="The array in a .npz file, of both or of each in turn.")
    ] = None,
    spacing: Annotated[
        float | None, typer.Option(help="Pixel size in mm, if not the files'.")
    ] = None,
    as_json: AsJson = False,
    plot: Plot = None,
) -> None:
    """Estimate SNR and AUC, with intervals, from images with and without a signal."""
    import numpy as np

    from ..estimation.images import crop_start
    from ..estimation.localization import require_signal_at
    from ..io.pooling import get_shared_unit, require_same_dose, shared_settings

    if (center and center_mm) or None not in (fwhm, fwhm_mm):
        raise ValueError("Give a centre or a width in pixels or in mm, not both.")
    if series and (present_series or absent_series):
        raise ValueError("Give --series, or --present-series and --absent-series, not both.")
    labels = _for_each_class("--series", series)
    labels = [present_series or labels[0], absent_series or labels[1]]
    check_plot(plot)
    sets = [
        dh.io.read_images(
            paths,
            step=step,
            spacing=spacing,
            series=its_series,
            key=keys[0] if keys else None,
            mixed_scans=mixed_scans,
        )
        for paths, its_series, keys in zip(
            (present, absent), labels, _for_each_class("--key", key), strict=True
        )
    ]
    shared_settings([("--present", sets[0].settings), ("--absent", sets[1].settings)])
    get_shared_unit([("--present", sets[0].unit), ("--absent", sets[1].unit)])
    # Within one series, the exposure differs by tube current modulation and not by dose level.
    if not mixed_scans and sets[0].series != sets[1].series:
        require_same_dose({"--present": sets[0].exposure, "--absent": sets[1].exposure})
    same_paths = {path.resolve() for path in present} & {path.resolve() for path in absent}
    if same_paths and (twice := set(sets[0].series) & set(sets[1].series)):
        raise ValueError(
            f"The series {min(twice)} is in both classes. Pick each class's own with "
            "--present-series and --absent-series."
        )
    pitch = _pitch(*sets)
    if pitch is None and fwhm_mm is not None:
        raise ValueError("These files state no pixel size, so give --fwhm in pixels.")
    pitch = pitch or (1.0, 1.0)
    rows, columns = sets[0].shape[1:]
    if center_mm is not None:
        center = _pixel_at(center_mm, *sets)
    stacks = [images.values for images in sets]
    if center is None:
        center = ((columns - 1) / 2, (rows - 1) / 2)
        # Check the whole images, since the crop may cut the signal off.
        if size is not None or channels != "none":
            hint = "Pass the signal's true position as --center"
            finite = [x if np.isfinite(x).all() else np.where(np.isfinite(x), x, 0) for x in stacks]
            require_signal_at(np.array(center), finite, hint)
    if size is not None:
        stacks = [dh.estimation.crop(stack, center=center, size=size) for stack in stacks]
        center = tuple(center - crop_start((rows, columns), center, size))
    if fwhm_mm is None:
        fwhm_mm = pitch[0] * (FWHM_PER_SIDE * min(stacks[0].shape[1:]) if fwhm is None else fwhm)
    estimator = getattr(dh.estimation, "unknown_means" if method == "unbiased" else method)
    result = estimator(
        *stacks,
        channels=_channels(channels, count, fwhm_mm, pitch[0]),
        pixel_size=pitch,
        center=center,
        confidence=confidence,
    )
    if as_json:
        print_json(result.to_dict())
    else:
        output.print(repr(result), soft_wrap=True)
    if plot is not None:
        save_plot(plot, lambda ax: dh.plot.roc(result, ax=ax))

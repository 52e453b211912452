"""Every static size of a study, and the one place that decides them.

Array shapes cannot depend on traced values, so they are worked out from concrete ones and kept.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike

from .._core import paths
from .._core.arrays import Real, namespace, on_host
from .._core.parts import is_valid
from ..geometry import AbstractGeometry, ConeBeam, Footprint, Grid
from ..geometry.gantry import CENTRED
from ..geometry.helix import Helix
from ..geometry.sizes import has_dense_plane, is_worth_factoring
from .lattice import Lattice
from .scatter_sizes import ScatterNeeds, ScatterSizes

if TYPE_CHECKING:
    from ..study import Study, Task

# Each path with the values that it will take, or with its bounds.
Ranges = Mapping[str, ArrayLike]

UNLIMITED = 1 << 20
ALL_VIEWS = 1 << 30
# For a fan beam and a cone beam, whose work grows faster with it.
DEFAULT_HEADROOM = {2: 2.0, 3: 1.5}
# A study drops its evenly spaced rays if it expects a larger error than this in the data's SNR.
RAY_ERROR = 0.005
# The most rays each way for a background with detail finer than a bin.
MOST_BACKGROUND_RAYS = 8
# Points on a focal spot have shadows this fraction of a bin, or of a wider signal, apart. The
# data's SNR is then within 0.5%. There are at least and at most so many each way.
FOCAL_SPACING, FOCAL_SAMPLES = 0.2, (5, 64)
# With blur, the data's template rings on for several of the blur's margins beyond the signal.
RINGING = 4

# The half turns that serve one turn of a circle, and a traced helix down to a pitch of about 0.2.
FEWEST_HALF_TURNS, TRACED_HALF_TURNS = 2, 16

# What a geometry's `any_angles` and rounding may miss.
_SLACK = 1.005
# A small signal's size is often varied severalfold, and its patch costs little.
_SPARE_FOR_SIGNAL = 8
# The parts that only read the data.
_READERS = ("reconstruction.", "observer.")


class Windows(NamedTuple):
    """Detector samples under the ROI and under the signal, and the bins that the ROI travels."""

    rows: int = UNLIMITED
    bins: int = UNLIMITED
    travel: int = UNLIMITED
    signal_rows: int = UNLIMITED
    signal_bins: int = UNLIMITED

    def with_headroom(self, factor: float) -> "Windows":
        """Room for shadows `factor` times as large, anywhere in the field of view."""
        rows, bins, _, signal_rows, signal_bins = (_whole(size * factor, 2) for size in self)
        spare = _SPARE_FOR_SIGNAL
        return Windows(rows, bins, UNLIMITED, signal_rows + spare, signal_bins + spare)

    def union(self, other: "Windows") -> "Windows":
        return Windows(*map(max, self, other))


class Layout(NamedTuple):
    """By default, the whole detector and one ray a bin."""

    windows: Windows = Windows()
    # Filtered bins that are needed before the first bin and after the last, for a half fan.
    overhang: tuple[int, int] = (0, 0)
    # Evenly spaced rays each way under the signal, or None for rays that follow its edges.
    subsamples: int | None = 1
    # Evenly spaced rays each way with which the background sets the noise.
    background_subsamples: int = 1
    # Points each way on a focal spot, unless the measurement sets their number.
    focal_samples: int = FOCAL_SAMPLES[0]
    # Samples at a patch's edge that blur makes inexact, and rows that a reconstruction mixes.
    blur_margin: int = 0
    row_margin: int = 0
    # The bins under a large plane in all its views, if there are few enough for a dense factor.
    factored_samples: int = 0
    # The shape of the pixels that a reconstruction solves for, if the study decides it.
    field: tuple[int, ...] = ()
    # Whether all rays are known to have one weight, which spares compiling the general rule.
    is_even_scan: bool = False
    # Whether all but the reconstruction and the observer is known to be valid, which likewise
    # spares compiling the checks.
    is_checked: bool = False
    # The grid that stands for the task's clutter, if it has any.
    clutter: Lattice | None = None
    # The views in a row that reach the ROI or the signal, if no others matter.
    views: int = ALL_VIEWS
    # The most half turns between two views that see a voxel along one line.
    half_turns: int = FEWEST_HALF_TURNS
    # The views and the points of the detector at which scatter is tallied.
    scatter: ScatterSizes = ScatterSizes()

    @staticmethod
    def of_geometry(geometry: AbstractGeometry) -> "Layout":
        """For a reconstruction of the whole detector's data."""
        known = on_host(geometry)
        offset = on_host((known or geometry).half_fan_offset())
        overhang = _whole_overhang([geometry.num_bins] * 2 if offset is None else _overhang(offset))
        turns = TRACED_HALF_TURNS if known is None else int(_half_turns(known))
        return Layout(overhang=overhang, is_even_scan=geometry.is_even_scan(), half_turns=turns)

    @staticmethod
    def fit(study: "Study", ranges: Ranges | None = None) -> "Layout":
        """The least layout for every combination of values within `ranges`.

        Without `ranges`, one with the study's headroom, which keeps its present windows while they
        are enough, so that a new value does not recompile. Sizes that depend on traced or unbounded
        values stay as they are.
        """
        geometry, layout = study.geometry, _from_structure(study)
        varied = {path: x for path, x in (ranges or {}).items() if _changes_sizes(study, path)}
        layout = layout._replace(clutter=_clutter_lattice(study, varied))
        placing = {"geometry": geometry, "task": study.task, "roi": study.roi}
        if (known := on_host((placing, varied, study.measurement.penumbra()))) is None:
            return layout
        needs = _Needs(*_greatest(_needs, paths.replace(study, known[0], validate=False), known[1]))
        layout = _with_known_facts(_with_counts(layout, study, needs), study, ranges)
        layout = layout._replace(field=_field_shape(layout.field, study, needs))
        # Interpolation and rounding to whole samples add three.
        least = Windows(*map(_whole, np.multiply(needs[:5], _SLACK) + 3, (1, 4, 128, 2, 4)))
        overhang = np.array([needs.bins_before, needs.bins_after])
        is_new, factor = study.layout is None, study.headroom or DEFAULT_HEADROOM[geometry.ndim]
        # Off the circle, a need can be greatest between the bounds of a geometry's vectors.
        is_bounded = all(
            np.isfinite(x).all() and not _bends_orbit(study, p) for p, x in known[1].items()
        )
        if ranges is not None and is_bounded:
            layout = _with_turns(layout, needs, 1.0, is_kept=False)
            return layout._replace(windows=least, overhang=_whole_overhang(overhang))
        layout = _with_turns(layout, needs, factor, is_kept=not is_new)
        if is_new or layout.windows.union(least) != layout.windows:
            layout = layout._replace(windows=least.with_headroom(factor))
        if is_new or any(overhang > layout.overhang):
            roomy = np.maximum(overhang, np.minimum(factor * overhang, geometry.num_bins))
            layout = layout._replace(overhang=_whole_overhang(roomy))
        return layout

    def union(self, other: "Layout") -> "Layout":
        """One that serves wherever either does."""
        return Layout(
            self.windows.union(other.windows),
            (max(self.overhang[0], other.overhang[0]), max(self.overhang[1], other.overhang[1])),
            self.subsamples and other.subsamples and self.subsamples,
            max(self.background_subsamples, other.background_subsamples),
            max(self.focal_samples, other.focal_samples),
            max(self.blur_margin, other.blur_margin),
            max(self.row_margin, other.row_margin),
            max(self.factored_samples, other.factored_samples),
            tuple(map(max, self.field or other.field, other.field or self.field)),
            self.is_even_scan and other.is_even_scan,
            self.is_checked and other.is_checked,
            clutter=self.clutter.union(other.clutter) if self.clutter else other.clutter,
            views=max(self.views, other.views),
            half_turns=max(self.half_turns, other.half_turns),
            scatter=self.scatter.union(other.scatter),
        )

    def views_read(self, geometry: AbstractGeometry) -> int:
        return min(self.views, geometry.num_views)

    def filtered_bins(self, num_bins: int) -> int:
        return num_bins + sum(self.overhang)

    def image_window(self, num_rows: int, num_bins: int) -> tuple[int, int, int]:
        """The rows and filtered bins that the pixels read in one view, and how far those travel."""
        rows = self.windows.rows + 2 * (self.row_margin + self.blur_margin)
        bins = min(self.windows.bins, self.filtered_bins(num_bins))
        return (
            min(rows, num_rows),
            bins,
            min(self.windows.travel, self.filtered_bins(num_bins) - bins),
        )

    def signal_window(self, num_rows: int, num_bins: int) -> tuple[tuple[int, int], int]:
        """The rows and bins under the signal, and the margin that they include."""
        margin = RINGING * self.blur_margin
        rows, bins = self.windows.signal_rows + 2 * margin, self.windows.signal_bins + 2 * margin
        return (min(rows, num_rows), min(bins, num_bins)), margin


def ray_error(geometry: AbstractGeometry, task: "Task") -> Real:
    """About the relative error that evenly spaced rays make in the data's SNR.

    For a Gaussian of deviation σ, bins b wide and rays h apart, the midpoint rule's is
    h²/(24·σ·max(2σ, √π·b)) along each axis.
    """
    xp, shapes = namespace(geometry, task), task.inserts()
    if not all(shape.is_smooth for shape in shapes):
        return np.inf
    sigma = xp.min(xp.stack([shape.finest_detail() for shape in shapes])) / math.sqrt(
        8 * math.log(2)
    )
    width = geometry.ray_spacing()
    step = width / (geometry.subsamples or 1)
    error = step**2 / (24 * sigma * xp.maximum(2 * sigma, math.sqrt(math.pi) * width))
    # What tells two shapes apart is finer than either: up to nine times in the mean square.
    error *= (1 + geometry.has_height) * (1 if len(shapes) == 1 else 9)
    # Past one deviation between rays, the signal starts to fall between them.
    return xp.maximum(error, RAY_ERROR * (step / sigma) ** 4)


class _Needs(NamedTuple):
    """What one study needs, not yet rounded. The first five are as in `Windows`."""

    rows: float
    bins: float
    travel: float
    signal_rows: float
    signal_bins: float
    views: float
    half_turns: float
    bins_before: float
    bins_after: float
    ray_error: float
    background_rays: float
    focal_samples: float
    samples: float
    scatter_nodes_per_view: float
    scatter_rows: float
    scatter_columns: float
    field_x: float
    field_y: float
    field_z: float


def _from_structure(study: "Study") -> Layout:
    """The study's present layout, with the sizes that need none of its values."""
    geometry = study.geometry
    has_edges = not all(shape.is_smooth for shape in study.task.inserts())
    count = None if geometry.automatic_subsamples and has_edges else geometry.subsamples
    layout = study.layout or Layout.of_geometry(geometry)._replace(is_even_scan=False)
    if not _is_local(study):
        layout = layout._replace(views=ALL_VIEWS)
    if study.layout is None or not geometry.automatic_subsamples:
        layout = layout._replace(background_subsamples=count or 1)
    blur, rows = study.measurement.margin(), study.reconstruction.row_margin()
    return layout._replace(subsamples=count, blur_margin=blur, row_margin=rows)


def _is_local(study: "Study") -> bool:
    """Whether only views that reach the ROI or the signal matter. Others can share their noise."""
    shares_noise = study.measurement.extra_noise or study.task.clutter
    return study.reconstruction.is_local and not shares_noise


def _with_turns(layout: Layout, needs: _Needs, factor: float, *, is_kept: bool) -> Layout:
    """With room for `factor` times the views and half turns, unless the present ones will do."""
    if not (is_kept and needs.views <= layout.views <= 2 * factor * needs.views):
        views = _whole(factor * needs.views + 2, 2 ** max(int(np.log2(needs.views)) - 4, 1))
        layout = layout._replace(views=views if views < UNLIMITED else ALL_VIEWS)
    if needs.half_turns == FEWEST_HALF_TURNS:
        return layout._replace(half_turns=FEWEST_HALF_TURNS)
    if not (
        is_kept and int(needs.half_turns) <= layout.half_turns <= 2 * factor * needs.half_turns
    ):
        layout = layout._replace(half_turns=int(factor * needs.half_turns))
    return layout


def _half_turns(geometry: AbstractGeometry) -> float:
    turns = Helix.of(geometry).half_turns() if isinstance(geometry, ConeBeam) else 0
    return max(float(turns), FEWEST_HALF_TURNS) if np.isfinite(turns) else FEWEST_HALF_TURNS


def _with_counts(layout: Layout, study: "Study", needs: _Needs) -> Layout:
    """With the rays, the focal points and the dense factor that `needs` asks for."""
    if not 0.9 * layout.factored_samples < needs.samples <= layout.factored_samples:
        samples = _whole(needs.samples, 256)
        is_factored = is_worth_factoring(study.grid_shape, study.geometry.num_views, samples)
        layout = layout._replace(factored_samples=samples * is_factored)
    scatter = ScatterNeeds(needs.scatter_nodes_per_view, needs.scatter_rows, needs.scatter_columns)
    layout = layout._replace(scatter=ScatterSizes.from_needs(scatter))
    layout = layout._replace(focal_samples=math.ceil(np.clip(needs.focal_samples, *FOCAL_SAMPLES)))
    if not study.geometry.automatic_subsamples:
        return layout
    kept = layout.subsamples if needs.ray_error <= RAY_ERROR else None
    # Two rays give the noise of a smooth background as all the kept ones would.
    rays = max(math.ceil(needs.background_rays), 2 if kept else 1)
    return layout._replace(subsamples=kept, background_subsamples=rays)


def _field_shape(kept: tuple[int, ...], study: "Study", needs: _Needs) -> tuple[int, ...]:
    """Each pixel costs time, so there is headroom only if the study asks for it."""
    if not study.reconstruction.sizes_its_field():
        return ()
    least = np.array(needs[-3:])[: study.geometry.ndim][::-1]
    shape = tuple(_whole(size * (study.headroom or 1), 2) for size in least)
    is_kept = len(kept) == len(shape) and all((least <= kept) & (kept <= 1.1 * np.array(shape)))
    return kept if is_kept and study.headroom is None else shape


def _with_known_facts(layout: Layout, study: "Study", ranges: Ranges | None) -> Layout:
    """Without `ranges` any value may yet be traced, and nothing is known."""
    is_still = ranges is not None and not any(path.startswith("geometry") for path in ranges)
    is_fixed = ranges is not None and all(path.startswith(_READERS) for path in ranges)
    return layout._replace(
        is_even_scan=is_still and study.geometry.is_even_scan(),
        is_checked=is_fixed and (known := on_host(study)) is not None and bool(is_valid(known)),
    )


def _needs(study: "Study") -> _Needs:
    """For a study whose geometry, task and ROI have NumPy leaves."""
    geometry, task = study.geometry, study.task
    penumbra = np.asarray((on_host(study.measurement) or study.measurement).penumbra())
    with np.errstate(all="ignore"):
        circle, offset = geometry.any_angles(), geometry.half_fan_offset()
        views, rows = circle or geometry.views(), geometry.detector_shape[0]
        roi = Footprint.of(views, [study.grid.envelope()])
        signal = Footprint.of(views, task.envelopes(penumbra))
        both = Footprint.of(views, [study.grid.envelope(), *task.envelopes(penumbra)])
        first, end = (
            both.view_range(rows) if circle is None and _is_local(study) else (0, ALL_VIEWS)
        )
        detail = min(shape.finest_detail() for shape in task.background.shapes())
        signal_detail = min(shape.finest_detail() for shape in task.inserts())
        # At the isocentre, a spot's shadow is `lever` times its size.
        lever = abs(1 - 1 / geometry.magnification())
        narrowest_bin = min(geometry.pitches()) / geometry.magnification()
        sizes = np.r_[
            _extent(roi, None if circle else rows),
            np.ptp(roi.low[1]) + np.ptp(offset),
            _extent(signal, None if circle else rows),
            end - first,
            _half_turns(geometry) if study.reconstruction.is_local else FEWEST_HALF_TURNS,
            _overhang(offset),
            ray_error(geometry, task) if geometry.automatic_subsamples else 0.0,
            min(geometry.ray_spacing() / detail, MOST_BACKGROUND_RAYS),
            2 * penumbra * lever / (FOCAL_SPACING * max(narrowest_bin, signal_detail)),
            _samples_under(geometry, study.grid),
            study.measurement.plan_scatter(task.background, geometry),
            study.reconstruction.field_needed(study),
        ]
    return _Needs(*sizes)


def _extent(shadow: Footprint, num_rows: int | None) -> np.ndarray:
    """The most rows and bins under it. With `num_rows`, views that miss the rows need none."""
    rows, bins = shadow.high - shadow.low
    rows = rows if num_rows is None else np.where(shadow.meets_rows(num_rows), rows, 0)
    return np.array([rows.max(), bins.max()])


def _samples_under(geometry: AbstractGeometry, grid: Grid) -> float:
    """For a plane too large to be factored as a matter of course; otherwise zero."""
    if grid.ndim == 3 or has_dense_plane(grid.shape):
        return 0.0
    x, y = np.meshgrid(*(np.asarray(axis)[[0, -1]] for axis in grid.axes()))
    bins = geometry.views().upright.shadow(x.ravel(), y.ravel()).bin
    before, after = _overhang(geometry.half_fan_offset())
    return float(np.sum(np.ptp(bins.clip(-before, geometry.num_bins + after), axis=1) + 3))


def _clutter_lattice(study: "Study", ranges: Ranges) -> Lattice | None:
    """Its sizes follow from few of the study's values, so the others may be traced."""
    if (clutter := study.task.clutter) is None:
        return None
    region = "task.background" if clutter.within is None else "task.clutter.within"
    spectrum = [f"task.clutter.{name}" for name in ("exponent", "longest", "shortest")]
    sizing = ("geometry", region, "task.signal", "task.alternative", *spectrum)
    ranges = {path: x for path, x in ranges.items() if path.startswith(sizing)}
    if (known := on_host(({path: study.get(path) for path in sizing}, ranges))) is None:
        return study.layout.clutter if study.layout else None
    study = paths.replace(study, known[0], validate=False)
    greatest = _greatest(lambda x: Lattice.needs(x.task, x.geometry), study, known[1])
    return Lattice.of(greatest, clutter.pixel_size)


def _greatest(of: Callable[["Study"], Any], study: "Study", ranges: Ranges) -> np.ndarray:
    """Each need is monotonic in each value, so its greatest is at a corner found path by path."""

    def needs(changes: Mapping[str, np.ndarray]) -> Any:
        return of(paths.replace(study, changes, validate=False))

    choices = {}
    for path, values in ranges.items():
        low, high = np.min(values, axis=0), np.max(values, axis=0)
        if np.isfinite([low, high]).any():
            low, high = (np.where(np.isfinite(end), end, study.get(path)) for end in (low, high))
            choices[path] = [low, high, np.where(abs(low) > abs(high), low, high)]
    worst = {
        path: np.argmax([needs({path: end}) for end in ends], axis=0)
        for path, ends in choices.items()
    }
    corners = [
        {path: choices[path][i] for path, i in zip(worst, picks, strict=True)}
        for picks in set(zip(*worst.values(), strict=True))
    ]
    return np.max([needs(corner) for corner in corners or [{}]], axis=0)


def _changes_sizes(study: "Study", path: str) -> bool:
    if path.startswith("geometry.angles"):
        return (known := on_host(study.geometry)) is None or known.any_angles() is None
    return not path.startswith(_READERS) and paths.unit_at(study, path) not in ("1/mm", "photons")


def _bends_orbit(study: "Study", path: str) -> bool:
    return (
        path.startswith("geometry.")
        and np.ndim(study.get(path.partition("[")[0])) > 0
        and (not path.startswith(("geometry.offset", "geometry.row_offset")))
        or path == "geometry.tilt"
    )


def _overhang(offset: Array | np.ndarray) -> list[float]:
    """The bins before and after a detector that mirror its longer side."""
    shift = float(offset.max() + offset.min()) / 2
    return [2 * side + 2 if side > CENTRED else 0.0 for side in (shift, -shift)]


def _whole_overhang(bins: Sequence[float] | np.ndarray) -> tuple[int, int]:
    return _whole(bins[0], 32), _whole(bins[1], 32)


def _whole(size: float, multiple: int) -> int:
    """Rounded up, so that similar studies share their compiled code."""
    return multiple * math.ceil(size / multiple) if size < UNLIMITED else UNLIMITED

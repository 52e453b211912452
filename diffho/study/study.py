"""The one noun of the library."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Self, final

import equinox as eqx
import jax
import numpy as np

from .._core import paths
from .._core.arrays import is_traced, on_host, per_axis, spread, to_device
from .._core.fields import component, setting
from .._core.parts import Part, Requirement
from ..geometry import ROI, AbstractGeometry, Grid
from ..measurement import AbstractMeasurement, Layout
from ..measurement.decomposition import check_output
from ..measurement.layout import ALL_VIEWS
from ..observers import AbstractObserver, Hotelling
from ..reconstruction import AbstractReconstruction
from .effective_attenuation import check_spectrum_change
from .task import Task

# Past this many samples in a helical study, headroom costs more than compiling again does.
MANY_SAMPLES = 1e7


@final
class Study(Part):
    """A task, measured by a scanner, reconstructed on some pixels, and read by an observer.

    Every physical quantity is an array leaf, so any can be differentiated or vmapped.

    Under a trace, the ROI's and the signal's shadows on the detector may grow by the factor
    `headroom` (by default 2, and 1.5 for a cone beam). Past it the figures are NaN. Concrete
    values, `sweep`, and `optimize` with finite bounds, are not limited by it.
    """

    geometry: AbstractGeometry = component("the scanner", AbstractGeometry)
    measurement: AbstractMeasurement = component("the data's statistics", AbstractMeasurement)
    task: Task = component("what is to be told apart", Task)
    reconstruction: AbstractReconstruction = component("data to image", AbstractReconstruction)
    roi: ROI | Grid = component("the pixels that the observer sees", ROI, Grid)
    observer: AbstractObserver = component("who reads them", AbstractObserver, default=Hotelling)
    headroom: float | None = setting(
        "factor by which traced sizes may grow", default=None, kw_only=True
    )
    layout: Layout = eqx.field(static=True, default=None, kw_only=True, repr=False)

    @property
    def grid(self) -> Grid:
        """The pixels of `roi`, placed in the scanner."""
        return self.roi.grid(self.task.position)

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """`grid.shape`, without the work of placing the pixels."""
        return self.roi.grid_shape(self.geometry.ndim)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """`grid_shape`, behind an axis of energy channels if each has an image of its own."""
        is_one = self.reconstruction.output is not None
        return (*(() if is_one else self.measurement.channel_shape), *self.grid_shape)

    @property
    def dtype(self) -> np.dtype:
        """What the study computes in; `astype` changes it."""
        return self.geometry.angles.dtype

    def completed(self) -> dict[str, Any]:
        ndim, position = self.geometry.ndim, self.task.position
        if len(position) > ndim:
            raise ValueError(
                "task.position must be (x, y) for a FanBeam or any scan in 2-D; got three values."
            )
        if self.headroom is not None and self.headroom < 1:
            raise ValueError(f"Study.headroom must be at least 1; got {self.headroom}.")
        filled: dict[str, Any] = {}
        if len(position) < ndim:
            values = per_axis(position if is_traced(position) else np.asarray(position), ndim, 0.0)
            filled["task.position"] = to_device(values, position.dtype)
        if isinstance(self.roi, ROI):
            filled["roi.offset"] = spread(self.roi.offset, ndim)
        if self.geometry.subsamples is None:
            filled["geometry.automatic_subsamples"] = True
        study = paths.replace(self, filled, validate=False)
        study._check_reconstruction()
        (on_host(study.task) or study.task).check(study.measurement, study.geometry)
        return vars(study.with_layout(Layout.fit(study)))

    def implied(self) -> tuple[str, ...]:
        return ("layout",)

    def _check_reconstruction(self) -> None:
        placement = (self.roi, self.task.position)
        roi, position = on_host(placement) or placement
        self.reconstruction.check(self.geometry, roi.grid(position))
        if self.reconstruction.output is not None:
            check_output(self.reconstruction.output, self.measurement, self.geometry)

    def with_layout(self, layout: Layout) -> Self:
        """A copy with these sizes. Subsamples that they find too few are dropped, unless set."""
        geometry = self.geometry
        if layout.subsamples is None and geometry.automatic_subsamples:
            geometry = geometry.unchecked(**vars(geometry) | {"subsamples": None})
        layout = layout._replace(subsamples=geometry.subsamples)
        return self.unchecked(**vars(self) | {"geometry": geometry, "layout": layout})

    def specialised(self) -> Self:
        """A copy for one call, whose layout says what is known of its concrete values."""
        is_large = self.reconstruction.samples_read(self.geometry, self.layout) > MANY_SAMPLES
        if is_large and self.layout.views < ALL_VIEWS and on_host(self) is not None:
            return self.with_layout(Layout.fit(self, {}))
        if self.layout.is_even_scan or not self.geometry.is_even_scan():
            return self
        return self.with_layout(self.layout._replace(is_even_scan=True))

    def rebuilt(self, changes: dict[str, Any]) -> Self:
        is_local = getattr(changes.get("reconstruction", self.reconstruction), "is_local", None)
        if (
            changes.keys() <= {"reconstruction", "observer"}
            and is_local == self.reconstruction.is_local
        ):
            # These move no shadow, which spares most of the checks.
            parts = {name: self.converted(name, part) for name, part in changes.items()}
            new = self.unchecked(**vars(self) | parts)
            new._check_reconstruction()
            if new.reconstruction.sizes_its_field() != bool(new.layout.field):
                return new.with_layout(Layout.fit(new))
            return new.with_layout(new.layout._replace(row_margin=new.reconstruction.row_margin()))
        if "layout" in changes:
            return super().rebuilt(changes)
        is_even = self.layout.is_even_scan and "geometry" not in changes
        layout = self.layout._replace(is_even_scan=is_even, is_checked=False)
        new = super().rebuilt(changes | {"layout": layout})

        def form(study: Study) -> object:
            return jax.tree.structure((study.geometry, study.task, study.roi)), study.headroom

        if form(new) == form(self):
            return new
        # This recompiles in any case, so the windows may as well shrink.
        if (fresh := new.with_fresh_layout()).layout.windows != Layout().windows:
            return fresh
        growth = max(np.divide(new.grid_shape[-2:], self.grid_shape[-2:]).max(), 1)
        windows = new.layout.windows.with_headroom(growth) if growth > 1 else new.layout.windows
        return new.with_layout(new.layout._replace(windows=windows))

    def with_fresh_layout(self) -> Self:
        """A copy with the sizes that it would have if it were built anew."""
        return self.with_layout(Layout.fit(self.unchecked(**vars(self) | {"layout": None})))

    def replace(self, changes: Mapping[str, Any]) -> Self:
        known = {path: value for path, value in changes.items() if not is_traced(value)}
        base: Study = self
        if 0 < len(known) < len(changes):
            # The concrete changes can resize the windows, if they are valid on their own.
            with contextlib.suppress(ValueError):
                base = self.with_layout(paths.replace(self, known).layout)
        study = paths.replace(base, changes)
        check_spectrum_change(study.task, study.measurement, changes.keys())
        return study

    def requirements(self) -> Iterator[Requirement]:
        for envelope in self.task.envelopes():
            yield (
                self.geometry.sees(per_axis(envelope.center, 3)),
                "task.position puts the signal outside the field of view: in some views its rays "
                "miss the detector.",
            )
        if self.geometry.is_parallel:
            return
        views = self.geometry.views()
        for shape in self.task.background.shapes():
            if self.measurement.transports_photons():
                yield (
                    ~shape.contains(tuple(views.detector_center.T)).any(),
                    "In some views the detector lies inside the body, so its scatter cannot be "
                    "computed. Move it away, or state the scatter as Scatter(ratio=…).",
                )
            yield (
                ~shape.contains(tuple(views.source.T)).any(),
                f"In some views the source lies inside the body: task.background's "
                f"{type(shape).__name__}. Move the source away, or shrink the body.",
            )

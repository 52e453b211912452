"""What a measurement hands to a reconstruction: its views, and its statistics on any patch."""

import dataclasses
import math
from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .._core.batching import batch_size, map_views
from ..geometry import AbstractGeometry, Envelope, Footprint, Patch, Views
from ..geometry.patches import PatchData
from .base import AbstractMeasurement, Classes
from .covariance import DataCovariance
from .decomposition import Channels, Decomposed
from .layout import Layout
from .neighbours import Correlations
from .noise import RayNoise
from .outputs import AbstractOutput
from .projected_clutter import ClutterField


@final
class Contrast(eqx.Module):
    """The classes' mean difference and their noise, under the signal's shadow."""

    patch: Patch
    difference: PatchData
    noise: RayNoise


@final
class Scan(eqx.Module):
    """Some or all of the views of `geometry`. A bare scan has no statistics."""

    geometry: AbstractGeometry
    views: Views
    all_views: Views
    layout: Layout = eqx.field(static=True)
    measurement: AbstractMeasurement = None  # type: ignore[assignment]
    classes: Classes = None  # type: ignore[assignment]
    contrast: Contrast = None  # type: ignore[assignment]
    clutter: ClutterField | None = None
    # The energy channel for which a reconstruction's weights are wanted, if there are several.
    channel: Int[Array, ""] | None = None

    @staticmethod
    def bare(geometry: AbstractGeometry, layout: Layout) -> "Scan":
        views = geometry.views()
        return Scan(geometry, views, views, layout)

    @staticmethod
    def of(
        geometry: AbstractGeometry,
        layout: Layout,
        measurement: AbstractMeasurement,
        classes: Classes,
        envelopes: Sequence[Envelope],
        roi: Envelope,
    ) -> tuple["Scan", Bool[Array, ""]]:
        """The scan, and whether `layout` holds the shadow of the signal's `envelopes`.

        If the layout has fewer views than the geometry, they are those that reach these or `roi`.
        """
        all_views = geometry.views()
        views, has_all = _views_reaching(all_views, [*envelopes, roi], layout.views)
        measurement = measurement.in_scan(classes.background, geometry, views, layout)
        shape, margin = layout.signal_window(*geometry.detector_shape)
        patch, fits = Footprint.of(views, envelopes).patch(views, shape, (margin, margin))
        difference, noise = measurement.contrast(classes, geometry, patch, layout)
        contrast = Contrast(patch, patch.filled(difference), noise)
        scan = Scan(geometry, views, all_views, layout, measurement, classes, contrast)
        fits &= measurement.fits_layout()
        return scan, fits & has_all & (measurement.margin() <= layout.blur_margin)

    def __getitem__(self, chosen: Int[Array, " chosen"]) -> "Scan":
        """The scan of some of its views."""
        patch, views = self.contrast.patch, self.views[chosen]
        patch = Patch(views, patch.first_row[chosen], patch.first_bin[chosen], patch.shape)
        noise = self.contrast.noise.map(lambda values: values[..., chosen, :, :])
        contrast = Contrast(patch, self.contrast.difference[..., chosen, :, :], noise)
        return dataclasses.replace(self, views=views, contrast=contrast)

    def as_output(self, output: AbstractOutput) -> tuple["Scan", Channels]:
        """The scan of one output, and each channel's part in its variance under the signal."""
        model, under = Decomposed.of(self.measurement, output), self.contrast
        # The slope midway between the classes keeps a weak signal clear of rounding.
        midway = (under.patch, under.difference / 2)
        slopes = model.slopes(self.classes.background, self.geometry, *midway)
        contrast = Contrast(under.patch, *model.mixed(slopes, under.difference, under.noise))
        parts = jnp.square(slopes) * under.noise.diagonal()
        return dataclasses.replace(self, measurement=model, contrast=contrast), parts

    def difference(self, patch: Patch) -> PatchData:
        """The mean with the signal, less that with the alternative or nothing."""
        return patch.paste(self.contrast.difference, self.contrast.patch)

    def mean(self, patch: Patch) -> PatchData:
        """The mean with the alternative or nothing, on a patch of whole rows."""
        background, _, alternative = self.classes
        rays = self.layout.subsamples or self.layout.background_subsamples
        mean, _ = self.measurement.moments(background, self.geometry, patch, rays)
        if alternative is None:
            return mean
        alone, under = Classes(background, alternative, None), self.contrast.patch
        added, _ = self.measurement.contrast(alone, self.geometry, under, self.layout)
        return mean + patch.paste(under.filled(added), under)

    def noise(self, patch: Patch) -> DataCovariance:
        """The noise that the observer meets. The patch holds whole rows, wherever they start."""
        background, rays = self.classes.background, self.layout.background_subsamples
        trim, blur = self.measurement.margin(), self.contrast.noise.blur

        def of_views(batch: tuple[Patch, Patch, RayNoise]) -> RayNoise:
            patch, under_signal, with_signal = batch
            rows = patch.whole_rows()
            with_signal = with_signal.map(lambda x: jnp.moveaxis(x, 0, -3))
            _, noise = self.measurement.moments(background, self.geometry, rows, rays)
            noise = noise.map(lambda x, over: rows.paste(over, under_signal, x, trim), with_signal)
            return dataclasses.replace(noise.map(patch.from_whole_rows), blur=None)

        # In batches that fit a cache, a gradient stores none of the steps.
        with_signal = self.contrast.noise.map(lambda x: jnp.moveaxis(x, -3, 0))
        with_signal = dataclasses.replace(with_signal, blur=None)
        size = batch_size(len(patch.views), math.prod(patch.shape))
        noise = map_views(of_views, (patch, self.contrast.patch, with_signal), size)
        noise = dataclasses.replace(noise, blur=blur)
        terms = self.measurement.extra_noise or ()
        if self.clutter is not None:
            terms += (self.clutter.term(self.measurement, background, self.geometry, patch, rays),)
        return DataCovariance(patch, noise, terms, correlations=self.correlations(patch))

    def correlations(self, patch: Patch) -> Correlations | None:
        """Between neighbouring bins, if they share charge."""
        if not self.measurement.shares_charge:
            return None
        scan = (self.classes.background, self.geometry)
        size = batch_size(len(patch.views), math.prod(patch.shape))
        return map_views(lambda part: self.measurement.correlations(*scan, part), patch, size)

    def background_variance(self, patch: Patch) -> PatchData:
        """Each ray's own variance with no signal, on a patch of whole rows."""
        background, rays = self.classes.background, self.layout.background_subsamples

        def of_views(rows: Patch) -> PatchData:
            _, noise = self.measurement.moments(background, self.geometry, rows, rays)
            return rows.filled(noise.diagonal())

        variance = map_views(of_views, patch, batch_size(len(patch.views), math.prod(patch.shape)))
        return variance if self.channel is None else variance[self.channel]

    def has_signal(self) -> Bool[Array, ""]:
        """Classes that are equal, but summed in another order, differ only by rounding."""
        shapes, difference = self.classes.inserts(), self.contrast.difference
        sizes = [shape.rough_line_integral() for shape in shapes[1:]]
        rounding = 8 * jnp.finfo(difference.dtype).eps * sum(sizes)
        return abs(difference).max() > rounding


def _views_reaching(
    views: Views, envelopes: Sequence[Envelope], count: int
) -> tuple[Views, Bool[Array, ""] | bool]:
    """`count` views in a row, and whether they hold all whose rows meet one of `envelopes`."""
    if count >= len(views):
        return views, True
    first, end = Footprint.of(views, envelopes).view_range(views.num_rows)
    first = jnp.minimum(first, len(views) - count)
    return views[first + jnp.arange(count)], end <= first + count

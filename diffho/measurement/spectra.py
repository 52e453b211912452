"""X-ray spectra and the layers that filter them."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.arrays import Real, Scalar, namespace
from .._core.fields import VECTOR, component, quantity
from .._core.parts import Part, Requirement
from .._core.programs import compiled
from ..phantoms.materials import ENERGY_RANGE, Material, material_field, tabulated, unit_attenuation

PerEnergy = Float[Array, " energy"]


@final
class Layer(Part):
    """A flat sheet that every ray crosses squarely."""

    material: Material = material_field("what it is made of")
    thickness: Scalar = quantity("along the beam", "mm", "non-negative")

    def line_integrals(self, energies: PerEnergy) -> PerEnergy:
        per_area = self.material.density * self.thickness
        return per_area * unit_attenuation(self.material.name, energies)


class AbstractSpectrum(Part):
    """Photons at a list of energies. With `photons` only their shares count; `mas` scales them."""

    # What turns `unfiltered` into photons per mm² and mAs at 1 m, if that is known.
    output_unit: ClassVar[float | None] = None

    filters: tuple[Layer, ...] | None = component(
        "layers that the beam crosses first", Layer, many=True, default=None, kw_only=True
    )
    calibration: Scalar | None = quantity(
        "for mas: a factor on a tube's output, or from a table to photons/mm²/mAs at 1 m",
        sign="positive",
        default=None,
        kw_only=True,
    )

    @abc.abstractmethod
    def unfiltered(self) -> tuple[PerEnergy, PerEnergy]:
        """Energies in keV and the photons at each. It also runs on NumPy leaves."""

    def highest_energy(self) -> Scalar:
        """An energy, in keV, at or somewhat above the last that has photons."""
        energies, photons = self.unfiltered()
        return jnp.where(photons > 1e-9 * photons.sum(), energies, 0).max()

    def voltages(self) -> tuple[Real, Real]:
        """The least and the greatest energy at which it may end, whatever its filters."""
        # Rounded up, so that it seldom moves during a search.
        end = 2 ** (jnp.ceil(4 * jnp.log2(jax.lax.stop_gradient(self.highest_energy()))) / 4)
        return end / 2**0.25, end

    def _filtered(self) -> tuple[PerEnergy, PerEnergy]:
        energies, photons = self.unfiltered()
        for layer in self.filters or ():
            photons = photons * namespace(self).exp(-layer.line_integrals(energies))
        return energies, photons

    def requirements(self) -> Iterator[Requirement]:
        yield (
            self._filtered()[1].sum() > 1e-18 * self.unfiltered()[1].sum(),
            f"{type(self).__name__}.filters stop the whole beam. Thicknesses are in mm.",
        )

    def bins(self) -> tuple[PerEnergy, PerEnergy]:
        """Energies in keV, and the share of the photons at each behind the filters."""
        energies, photons = self._filtered()
        return energies, photons / photons.sum()

    def output(self) -> Scalar:
        """The photons per mm² and mAs, 1 m from the source and behind the filters."""
        calibration = 1.0 if self.calibration is None else self.calibration
        return self._filtered()[1].sum() * (self.output_unit or 1.0) * calibration

    def filtered(self, material: Material | str, thickness: Real) -> Self:
        """This spectrum behind one more layer, `thickness` mm thick."""
        layer = Layer(material, thickness)  # type: ignore[arg-type]
        return dataclasses.replace(self, filters=(*(self.filters or ()), layer))

    def mean_energy(self) -> Scalar:
        """The photons' mean energy, in keV."""
        return _mean_energy(self)

    def half_value_layer(self, material: Material | str = "aluminium") -> Scalar:
        """The thickness of `material`, in mm, that halves the air kerma."""
        return _half_value_layer(self, Layer(material, 1.0))  # type: ignore[arg-type]


@compiled
def _mean_energy(spectrum: AbstractSpectrum) -> Scalar:
    energies, shares = spectrum.bins()
    return (energies * shares).sum()


@compiled
def _half_value_layer(spectrum: AbstractSpectrum, millimetre: Layer) -> Scalar:
    energies, shares = spectrum.bins()
    kerma = shares * energies * unit_attenuation("air", energies, transfer=True)
    attenuation = millimetre.line_integrals(energies).astype(kerma.dtype)

    # The kerma's logarithm is convex in the thickness, so Newton's steps from 0 never overshoot.
    def step(_: int, thickness: Scalar) -> Scalar:
        left = kerma * jnp.exp(-attenuation * thickness)
        mean_attenuation = (left * attenuation).sum() / left.sum()
        return thickness + jnp.log(2 * left.sum() / kerma.sum()) / mean_attenuation

    return jax.lax.fori_loop(0, 30, step, jnp.zeros((), kerma.dtype))


@final
class Spectrum(AbstractSpectrum):
    """A table: `fluence[k]` photons at `energies[k]`, on any grid and any scale."""

    energies: PerEnergy = quantity("each bin's centre", "keV", "non-negative", shapes=VECTOR)
    fluence: PerEnergy = quantity("photons in each bin", "", "non-negative", shapes=VECTOR)

    def completed(self) -> dict[str, Any]:
        if len(self.energies) != len(self.fluence):
            raise ValueError(
                f"Spectrum has {len(self.energies)} energies and {len(self.fluence)} values of "
                "fluence. Give one for each energy."
            )
        return {}

    def requirements(self) -> Iterator[Requirement]:
        yield self.fluence.sum() > 0, "Spectrum is empty: its fluence is zero at every energy."
        yield (
            (self.fluence * ~tabulated(self.energies)).sum() <= 1e-6 * self.fluence.sum(),
            f"Spectrum.energies {ENERGY_RANGE} wherever there is fluence. Are they in eV or MeV?",
        )
        yield from super().requirements()

    def unfiltered(self) -> tuple[PerEnergy, PerEnergy]:
        return self.energies, self.fluence

"""Why a figure cannot be given. Compiled code returns this, and only the outermost call raises."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int


class Fault(enum.IntEnum):
    """Of two faults, the later one here is the likelier cause of the other."""

    NONE = 0
    NOT_CONVERGED = enum.auto()
    DATA_NOT_CONVERGED = enum.auto()
    UNSOLVED = enum.auto()
    NO_SIGNAL = enum.auto()
    STARVED = enum.auto()
    BAD_VARIANCE = enum.auto()
    FIELD_TOO_SMALL = enum.auto()
    OUTGREW_LAYOUT = enum.auto()
    INVALID = enum.auto()


class Status(NamedTuple):
    """A `Fault`, and for a starved scan the fewest photons in a bin."""

    code: Int[Array, ""]
    photons: Float[Array, ""]

    @staticmethod
    def of(conditions: Mapping[Fault, ArrayLike], photons: ArrayLike = np.inf) -> "Status":
        """The gravest of the faults whose condition is false."""
        code = jnp.int32(Fault.NONE)
        for fault in sorted(conditions):
            code = jnp.where(conditions[fault], code, np.int32(fault))
        return Status(code, jnp.asarray(photons, np.float32))

    def worst(self) -> "Status":
        """Of a stack of them."""
        return Status(self.code.max(), self.photons.min())

    def with_another(self, other: "Status") -> "Status":
        return Status(jnp.maximum(self.code, other.code), jnp.minimum(self.photons, other.photons))

    @property
    def is_usable(self) -> Array:
        """Whether there is a figure, if only a lower bound."""
        return self.code <= Fault.NOT_CONVERGED

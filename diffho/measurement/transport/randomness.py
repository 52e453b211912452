"""Random numbers that depend only on the key, the photon's number and its collisions so far.

A photon then has the same history however the work is laid out, and nearly the same in a slightly
different scene.
"""

import jax
import numpy as np
from jaxtyping import Array, Float, UInt32

# Photons take turns among so many independent groups, whose spread gives the statistical error.
GROUPS = 32
# The fractions of these are the steps of a Kronecker sequence, one for each way a photon can start.
_STEPS = (np.array([(1 + 5**0.5) / 2, 2**0.5, 3**0.5, 7**0.5, 13**0.5, 11**0.5]) % 1) * 2**32

Bits = UInt32[Array, " photon"]


def _mixed(bits: Bits) -> Bits:
    """A hash in which each bit flips half of the others, with MurmurHash3's constants."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _uniform(bits: Bits) -> Float[Array, " photon"]:
    """On (0, 1), never at an end."""
    whole = jax.lax.bitcast_convert_type(bits >> 9, np.int32)
    return (whole.astype(np.float32) + 0.5) * 2.0**-23


def evenly_spread(
    seed: UInt32[Array, "2"], sample: Bits, variant: Bits
) -> list[Float[Array, " photon"]]:
    """Six numbers for each sample, which cover their cube more evenly than random ones.

    Each group of each `variant` is an independent sequence.
    """
    sequence, index = sample % GROUPS + GROUPS * variant, sample // GROUPS
    return [
        _uniform(index * np.uint32(step) + _mixed(_mixed(seed[0] + axis) ^ seed[1] ^ sequence))
        for axis, step in enumerate(_STEPS)
    ]


def stream(seed: UInt32[Array, "2"], number: Bits) -> Bits:
    """Where each photon's own numbers start."""
    return _mixed(_mixed(number ^ seed[1]) + seed[0])


def draw(place: Bits, count: int) -> tuple[list[Float[Array, " photon"]], Bits]:
    """The next `count` numbers of each stream, and its place after them."""
    places = [place + np.uint32(k * 0x9E3779B9 % 2**32) for k in range(count + 1)]
    return [_uniform(_mixed(x)) for x in places[:-1]], places[-1]

"""Noise as a pure function of a key and a position, so that every back end draws the same.

These functions take Python integers and int64 tensors, and Numba compiles them as they are.
"""

from typing import Any


def mix(bits: Any) -> Any:
    """Scramble 32 bits. The multipliers are from Chris Wellons's public-domain hash prospector."""
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return bits ^ (bits >> 15)


def pair_bits(key: Any, first: Any, second: Any) -> Any:
    """24 random bits for an ordered pair of positions."""
    return mix(mix(first ^ key) ^ second) >> 8


def signed_unit(bits: Any) -> Any:
    """24 bits as a number in (-1, 1) that is never zero, and exact in fp32."""
    return (2 * bits - 0xFFFFFF) * (1 / 0x1000000)


def noise_key(*counters: int) -> int:
    """A 31-bit key from a seed, a step and any further counters."""
    key = 0x3C6EF372
    for counter in counters:
        key = mix(mix(key ^ (counter & 0xFFFFFFFF)) ^ ((counter >> 32) & 0xFFFFFFFF))
    return key >> 1

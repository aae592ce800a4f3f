"""Stateless random numbers. Each is a hash of a key, such as a seed, an epoch and a pair."""

import numpy as np


def epoch_key(seed: int, epoch: int) -> np.ndarray:
    return mixed(mixed(np.zeros(1, np.uint64), seed % 2**63), epoch)


def mixed(keys: np.ndarray, salt: np.ndarray | int) -> np.ndarray:
    """Derive new uint64 keys with the SplitMix64 finaliser."""
    bits = scrambled(keys, np.atleast_1d(salt).astype(np.uint64) + 1)
    return bits ^ (bits >> np.uint64(31))


def scrambled(keys: np.ndarray, steps: np.ndarray | np.uint64) -> np.ndarray:
    """Advance SplitMix64's state by `steps`, and apply its two multiplying rounds."""
    bits = keys + np.atleast_1d(steps) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits


def uniform(keys: np.ndarray, salt: np.ndarray | int) -> np.ndarray:
    return ((mixed(keys, salt) >> np.uint64(12)) + 0.5) / 2**52

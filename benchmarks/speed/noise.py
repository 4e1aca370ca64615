"""Time secure noise, added and rounded to its grid, beside `torch.randn` alone."""

import torch
from measuring import interleaved

from hushgrad.mechanism import GaussianNoise
from hushgrad.randomness import Keystream


def compare(size):
    noise, total = GaussianNoise(Keystream(), sensitivity=1, noise_multiplier=1), torch.zeros(size)

    def secure():
        noise.add_to(total, divisor=2)
        return size

    times = interleaved({"secure": secure, "randn": lambda: len(torch.randn(size))}, seconds=4)
    print(f"| {size:,} | {times['secure'] * 1e9:.1f} ns | {times['secure'] / times['randn']:.2f} |")


if __name__ == "__main__":
    print("| Values | Per value | Times torch.randn |\n|---|---|---|")
    for size in (10_000, 100_000, 3_000_000, 30_000_000):
        compare(size)

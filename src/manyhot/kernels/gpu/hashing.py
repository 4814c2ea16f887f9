"""The CPU's hashes of integers, bit for bit."""

import triton.language as tl

from manyhot.kernels.gpu.jit import inline

GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)


@inline
def unsigned(x: tl.tensor) -> tl.tensor:
    return tl.cast(x, tl.int64).to(tl.uint64)


@inline
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@inline
def combine(state: tl.tensor, value: tl.tensor) -> tl.tensor:
    return mix((state + GOLDEN) ^ unsigned(value))


@inline
def key_bits(field: tl.tensor, id_: tl.tensor) -> tl.tensor:
    return mix(unsigned(id_) + unsigned(field) * GOLDEN)


@inline
def scale_down(bits: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (((bits >> 32) * unsigned(size)) >> 32).to(tl.int64)

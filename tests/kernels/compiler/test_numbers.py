"""The conversions and functions that kernels compute from bits, reached through `fuse`."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import manyhot as mh


@mh.fuse
def assign(out, x):
    out[:] = x


@mh.fuse
def exp_and_log(exp, log, x):
    exp[:], log[:] = np.exp(x), np.log(x)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_types_convert_exactly_as_torch_does(half):
    every_value = torch.arange(-(2**15), 2**15).short().view(half)
    wide = torch.empty(2**16)
    assign(wide, every_value)
    assert_identical(wide, every_value.float())

    ties = ((wide[1:].double() + wide[:-1]) / 2).float()
    near_ties = [(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)]
    anything = torch.arange(-(2**31), 2**31, 9973).int().view(torch.float32)
    wide = torch.cat([wide, *near_ties, anything, torch.tensor([65519.99, 65520])])
    narrow = torch.empty_like(wide, dtype=half)
    assign(narrow, wide)
    assert_identical(narrow, wide.to(half))


def test_float16_converts_on_a_processor_without_instructions_for_it():
    test = f"{__file__}::test_half_types_convert_exactly_as_torch_does[half0]"
    command = [sys.executable, "-m", "pytest", test]
    subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, check=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_and_log_are_within_two_units_in_the_last_place(dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    reach = -1.1 * np.log(limits.smallest_subnormal)
    edges = [
        0,
        -0.0,
        1,
        np.inf,
        -np.inf,
        np.nan,
        limits.max,
        limits.tiny,
        limits.smallest_subnormal,
    ]
    with np.errstate(all="ignore"):
        spread = [random.uniform(-reach, reach, 10**5), random.uniform(0, 2, 10**5), edges]
        x = np.concatenate([np.frombuffer(random.bytes(10**6), dtype), *spread]).astype(dtype)
        results = np.empty((2, len(x)), dtype)
        exp_and_log(*torch.from_numpy(results), torch.from_numpy(x))
        for function, actual in zip((np.exp, np.log), results, strict=True):
            expected = function(x.astype(np.longdouble)).astype(dtype)
            finite = np.isfinite(expected)
            np.testing.assert_array_equal(actual[~finite], expected[~finite])
            np.testing.assert_array_max_ulp(actual[finite], expected[finite], 2)

import functools

import device_table
import numpy as np
import pytest

import plait as pt

expected = functools.cache(device_table.expected)


@pytest.mark.parametrize("kind", device_table.KINDS)
def test_every_kind_of_device_gives_the_same_results(ctx, kind):
    run = device_table.KINDS[kind]()
    for transform in device_table.TRANSFORMS if ctx.executor.mode == "sync" else ["eager", "function"]:
        actual = device_table.results(run, transform)
        with pt.Context():
            wanted = expected(transform)
        for got, want in zip(actual, wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, err_msg=transform, strict=True)

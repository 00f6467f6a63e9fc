import numpy as np
import pytest
from device_table import TRANSFORMS, expected, one_by_one, results, through, together

import plait as pt

KINDS = {
    "remote": lambda devices: one_by_one(devices[0]),
    "custom over remote": lambda devices: one_by_one(through(devices[0])),
    "parallel over remote": lambda devices: together(pt.ParallelDevice(devices[:2])),
    "parallel over local and remote": lambda devices: together(pt.ParallelDevice(["CPU:0", devices[0]])),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_remote_devices_give_the_local_results(trio, transform):
    with pt.Context(), pt.cluster.connect(trio) as cluster:
        wanted = expected(transform)
        for name, kind in KINDS.items():
            for found, truth in zip(results(kind(cluster.cpus), transform), wanted, strict=True):
                np.testing.assert_allclose(found, truth, rtol=1e-4, atol=1e-5, strict=True, err_msg=name)

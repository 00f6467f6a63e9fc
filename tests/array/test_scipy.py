"""SciPy reads its Array API switch when it is imported, so this file runs itself as a script."""

import os
import subprocess
import sys


def test_scipy_runs_on_tensors():
    subprocess.run([sys.executable, __file__], env={**os.environ, "SCIPY_ARRAY_API": "1"}, check=True)


def main():
    import numpy as np
    from scipy import cluster, differentiate, fft, integrate, ndimage, signal, special, stats
    from scipy.optimize import elementwise
    from scipy.spatial.transform import Rotation

    import plait as pt

    calls = {
        "softmax": lambda xp, x: special.softmax(x, axis=1),
        "logsumexp": lambda xp, x: special.logsumexp(x, axis=0),
        "ndtr": lambda xp, x: special.ndtr(x),
        "fft": lambda xp, x: fft.irfft(fft.rfft(x) * 2),
        "zscore": lambda xp, x: stats.zscore(x),
        "ttest": lambda xp, x: stats.ttest_ind(x[0], x[1]).pvalue,
        "pearsonr": lambda xp, x: stats.pearsonr(x[0], x[1]).statistic,
        "rankdata": lambda xp, x: stats.rankdata(x, axis=1),
        "quantile": lambda xp, x: stats.quantile(x, 0.3),
        "whiten": lambda xp, x: cluster.vq.whiten(x),
        "trapezoid": lambda xp, x: integrate.trapezoid(x),
        "tanhsinh": lambda xp, x: integrate.tanhsinh(xp.exp, x[0], x[1]).integral,
        "derivative": lambda xp, x: differentiate.derivative(xp.sin, x).df,
        "find_root": lambda xp, x: elementwise.find_root(xp.tanh, (x[0] - 9, x[1] + 9)).x,
        "fftconvolve": lambda xp, x: signal.fftconvolve(x[0], x[1]),
        "gaussian_filter": lambda xp, x: ndimage.gaussian_filter(x, 1),
        "rotation": lambda xp, x: Rotation.from_rotvec(x[:, :3]).as_matrix(),
    }
    data = np.random.default_rng(0).normal(size=(4, 8))
    for name, call in calls.items():
        result = call(pt, pt.asarray(data))
        assert isinstance(result, pt.Tensor), name
        np.testing.assert_allclose(result.numpy(), call(np, data), atol=1e-9, err_msg=name)


if __name__ == "__main__":
    main()

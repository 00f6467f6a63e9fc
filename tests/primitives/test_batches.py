import numpy as np
import pytest

import plait as pt
from plait.primitives import batches

CALLS = {
    "sort": (lambda xp, x: xp.sort(x, -1)),
    "sort down": (lambda xp, x: xp.sort(x, 0)),
    "argsort": (lambda xp, x: xp.argsort(x, -1, stable=True)),
    "searchsorted": (lambda xp, x: xp.searchsorted(xp.sort(x[0, :, 0, 0]), x, side="right")),
    "fft": (lambda xp, x: xp.fft.fft(x)),
    "irfft": (lambda xp, x: xp.fft.irfft(xp.fft.rfft(x, axis=1), axis=1)),
    "inv": (lambda xp, x: xp.linalg.inv(x)),
    "solve": (lambda xp, x: xp.linalg.solve(x, x[..., :2] + 1)),
    "slogdet": (lambda xp, x: xp.linalg.slogdet(x)[1]),
    "eigvalsh": (lambda xp, x: xp.linalg.eigvalsh(x)),
    "pinv": (lambda xp, x: xp.linalg.pinv(x)),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(batches, "PIECE_WORK", 1 << 10)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_shared_work_is_right_and_the_same_at_every_thread_count(call):
    x, results = np.random.default_rng(0).standard_normal((7, 10, 6, 6)), []
    for threads in (1, 3):
        with pt.Context(threads=threads):
            results.append(call(pt, pt.asarray(x)).numpy())
    np.testing.assert_allclose(results[0], call(np, x), 1e-9, 1e-12)
    assert results[0].tobytes() == results[1].tobytes()


def test_an_error_in_any_piece_is_raised():
    x = np.random.default_rng(0).standard_normal((200, 4, 4))
    x[-3] = 0
    with pt.Context(threads=3), pytest.raises(np.linalg.LinAlgError, match="singular"):
        pt.linalg.inv(pt.asarray(x))

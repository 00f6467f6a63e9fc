"""A device that keeps only some bits of each float32, to show how a program would fare on narrower hardware."""

import numpy as np

import plait as pt


class LowPrecision(pt.Device):
    """Its payloads are NumPy arrays. Floats keep `bits` of their 23 after the point, with ties rounded to even."""

    def __init__(self, bits, name="/job:localhost/replica:0/task:0/device:NARROW:0"):
        super().__init__(name)
        self.bits = bits

    def copy_in(self, tensor):
        array = tensor.numpy()
        if tensor.dtype is pt.float32:
            fraction, exponent = np.frexp(array)
            with np.errstate(over="ignore"):
                array = np.asarray(np.ldexp(np.rint(np.ldexp(fraction, self.bits + 1)), exponent - self.bits - 1))
        return self.wrap(array, tensor.shape, tensor.dtype)

    def copy_out(self, tensor, target):
        return pt.asarray(tensor.payload, device=target)

    def execute(self, op, inputs, attrs):
        return tuple(map(self.copy_in, pt.execute(op, [x.payload for x in inputs], attrs)))


def fit(steps=60):
    """The error that is left after fitting a line by gradient descent."""
    x = pt.linspace(-1, 1, 64)
    y, weights = 3.14159 * x + 2.71828, pt.zeros(2)
    gradient = pt.function(pt.grad(lambda w: pt.mean((w[0] * x + w[1] - y) ** 2)))
    for _ in range(steps):
        weights = weights - 0.5 * gradient(weights)
    return float(np.abs(weights.numpy() - [3.14159, 2.71828]).max())


def main():
    for bits in (23, 10, 7, 3):
        with pt.Context(), pt.device(pt.register_device(LowPrecision(bits))):
            print(f"{bits:2} bits: error {fit():.1e}")


if __name__ == "__main__":
    main()

"""A device that counts the arithmetic and the memory traffic of whatever runs on it."""

from collections import Counter

import plait as pt


class Counting(pt.Device):
    def __init__(self, name="/job:localhost/replica:0/task:0/device:COUNT:0"):
        super().__init__(name)
        self.flops, self.bytes = Counter(), Counter()

    def copy_in(self, tensor):
        return self.wrap(tensor, tensor.shape, tensor.dtype)

    def copy_out(self, tensor, target):
        return tensor.payload.to_device(target)

    def execute(self, op, inputs, attrs):
        results = pt.execute(op, [x.payload for x in inputs], attrs)
        if not op.is_view:
            self.bytes[op.name] += sum(x.nbytes for x in (*inputs, *results))
        if op.name == "dot":
            self.flops[op.name] += 2 * results[0].size * inputs[0].shape[-1]
        elif op.is_elementwise or op.name.startswith("reduce"):
            self.flops[op.name] += inputs[0].size
        return tuple(map(self.copy_in, results))


def main():
    counting = pt.register_device(Counting())
    with pt.device(counting):
        x, w = pt.ones((32, 784)), pt.ones((784, 10))
        pt.function(pt.grad(lambda w: pt.sum(pt.tanh(x @ w))))(w)
    print(f"{'op':12}{'FLOPs':>12}{'bytes':>12}")
    for name, flops in counting.flops.most_common():
        print(f"{name:12}{flops:12,}{counting.bytes[name]:12,}")


if __name__ == "__main__":
    main()

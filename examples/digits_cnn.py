"""Teach a small convolutional network with batch norm to read the handwritten digits that ship in scikit-learn."""

from sklearn.datasets import load_digits

import plait as pt
from plait import nn

STEPS, BATCH, HELD_OUT = 300, 64, 360


def block(n_in, n_out):
    convolution = nn.Conv2d(n_in, n_out, 3, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm(n_out), nn.relu, lambda x: nn.max_pool2d(x, 2))


def flatten(x):
    return x.reshape(len(x), -1)


def main():
    pt.random.seed(0)
    digits = load_digits()
    order = pt.random.permutation(len(digits.target))
    images, labels = pt.asarray(digits.images[..., None] / 16, dtype=pt.float32), pt.asarray(digits.target)
    test, train = order[:HELD_OUT], order[HELD_OUT:]

    model = nn.Sequential(block(1, 16), block(16, 32), flatten, nn.Dropout(0.1), nn.Linear(2 * 2 * 32, 10))
    optimizer = pt.optim.AdamW(model, lr=pt.optim.cosine_decay(0.01, STEPS))

    @pt.function
    def train_step():
        batch = train[pt.random.integers(0, len(train), BATCH)]
        loss, grads = pt.value_and_grad(lambda m: nn.cross_entropy(m(images[batch]), labels[batch]))(model)
        optimizer.update(grads)
        return loss

    for step in range(1, STEPS + 1):
        loss = train_step()
        if step % 50 == 0:
            print(f"step {step} loss {loss:.3f}")

    model.eval()
    print(f"{pt.mean(model(images[test]).argmax(-1) == labels[test]):.1%} of {HELD_OUT} unseen digits are read right")


if __name__ == "__main__":
    main()

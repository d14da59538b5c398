"""Three ways to compute a softmax, side by side: `abreast run examples/bench_softmax.py`."""

import numpy as np

import abreast


def plain(x):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def in_place(x):
    x -= x.max(axis=1, keepdims=True)
    np.exp(x, out=x)
    x /= x.sum(axis=1, keepdims=True)
    return x


def by_row(x):
    return np.stack([plain(row[None])[0] for row in x])


@abreast.benchmark(params={"rows": [16, 512]}, variants={"way": [plain, in_place, by_row]})
def softmax(rows, way):
    x = np.random.standard_normal((rows, 1024)).astype("float32")
    return abreast.Work(way, args=(x,), bytes=2 * x.nbytes, reference=lambda x: plain(x.astype("float64")))

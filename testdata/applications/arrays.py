"""Many calls on small arrays, where numpy's own code matters more than its inner loops."""

import numpy as np

random = np.random.default_rng(1)
total = 0.0
for size in list(range(4, 44)) * 100:
    table = random.normal(size=(size, 4))
    order = np.argsort(table[:, 0])
    joined = np.concatenate([table[order], table[table[:, 1] > 0]])
    bins = np.unique((joined * 3).astype(np.int64))
    total += float(np.where(joined > 0, joined, -joined).mean(axis=0) @ joined[0] + bins.sum())
print(round(total, 6))

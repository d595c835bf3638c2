"""OGB's sampled GraphSAGE recipe for ogbn-products. Usage: ogbn_products.py [root] [epochs]

It runs unchanged under `torchrun`, and resumes from its checkpoint when it is started again.
"""

import sys
from pathlib import Path

import graphadv
from graphadv.data.named import ogb_dataset

root, epochs = sys.argv[1:] + ["data", "20"][len(sys.argv) - 1 :]
result = graphadv.train_fast(
    ogb_dataset("ogbn-products", Path(root)),
    model="sage",
    hidden=256,
    layers=3,
    batch_size=1024,
    fanout=10,
    lr=0.003,
    weight_decay=0,
    epochs=int(epochs),
    checkpoint=Path(root) / "products.checkpoint",
)
result.save(Path(root) / "products.npz")
print(result.metrics)

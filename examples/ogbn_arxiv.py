"""OGB's GCN recipe for ogbn-arxiv, with the adversary. Usage: ogbn_arxiv.py [root] [epochs]"""

import sys
from pathlib import Path

import graphadv
from graphadv.data.named import ogb_dataset

root, epochs = sys.argv[1:] + ["data", "500"][len(sys.argv) - 1 :]
result = graphadv.train_fast(
    ogb_dataset("ogbn-arxiv", Path(root)),
    model="gcn",
    hidden=256,
    layers=3,
    batch_norm=True,
    dropout=0.5,
    weight_decay=0,
    undirected=True,
    epochs=int(epochs),
)
print(result.metrics)

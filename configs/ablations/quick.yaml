# A first look, in a minute or two on a laptop: no download, GPU or SLURM.
encoder: {name: [pointnet-plain, transformer], preset: small}
pretext: {name: [mae, simclr, none], preset: small}
dataset: simpleshape-2k
points: 256
train: {steps: 150, batch_size: 32}
evaluate:
  - {task: probe, dataset: simpleshape-2k}
  - {task: retrieval, dataset: simpleshape-2k}

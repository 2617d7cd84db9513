# The study in docs/results.md: small networks on generated shapes, for a CPU.
encoder: {preset: small}
pretext: {preset: small}
dataset: composite-100k
seed: [0, 1, 2]
points: 256
train: {steps: 1500, batch_size: 32}

grids:
  - {encoder: pointnet-plain, pretext: [simclr, byol, mae, none]}
  - {encoder: dgcnn, pretext: [byol, none]}
  - {encoder: transformer, pretext: [mae, none], seed: 0}

evaluate:
  - {task: [probe, retrieval], dataset: modelnet40}

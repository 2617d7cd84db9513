# Why the small Transformer learns so little under `mae` on a CPU. docs/results.md has the answer.
encoder: {name: transformer, preset: small}
pretext: {name: mae, preset: small}
dataset: composite-100k
points: 256
train: {steps: 1500, batch_size: 32}
monitor: {every: 0}

grids:
  - {train.lr: [1e-3, 5e-3]}
  - {points: 1024, train.lr: 5e-3}
  - {pretext: {name: "mae+simclr:0.01"}, train.lr: 5e-3}

evaluate:
  - {task: probe, dataset: modelnet40, split: validation}

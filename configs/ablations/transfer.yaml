# The table in docs/results.md: `pretrained` beside the floor and the theses' pairs, at budgets for a CPU.
model: pretrained
encoder: {preset: small}
pretext: {preset: small}
dataset: composite-100k
points: 256
train: {steps: 1500, batch_size: 32}

grids:
  - {encoder: [pointnet-plain, dgcnn], pretext: byol}
  - {encoder: transformer, pretext: mae}
  - {encoder: surfels, pretext: none, points: 1024}

evaluate:
  - {task: [probe, retrieval], dataset: modelnet40}
  - {task: retrieval, dataset: modelnet40, rotate: [up, any]}
  - {task: fewshot, dataset: modelnet40, train.epochs: 20}
  - {task: finetune, dataset: modelnet40, labels: 0.1, votes: 0, train.epochs: 20}
  - task: robustness
    dataset: modelnet40
    limit: 400
    after: {task: finetune, labels: 0.1, votes: 0, train.epochs: 20}

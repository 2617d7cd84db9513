# Every encoder under every pretext on every dataset, at one budget. Add seeds with seed=[0,1,2].
dataset: [shapenet55, simpleshape-10k, simpleshape-100k, simpleshape-1m, composite-1m, densepoint, scannet]
seed: 0
points: 1024
train: {steps: 100000, batch_size: 128}

grids:
  - encoder: [pointnet, pointnet-plain, pointnet2, dgcnn, pointmlp-elite]
    pretext: [simsiam, byol, mae, colorize, simclr, swav, jepa, none]
  # Four micro-batches a step, so that a run can take one, two or four GPUs.
  - encoder: [transformer, transformer-base, pointmlp]
    pretext: [simsiam, byol, mae, colorize, jepa, none]
    train: {micro_batch_size: 32}
  # These losses need the whole batch at once.
  - encoder: [transformer, transformer-base, pointmlp]
    pretext: [simclr, swav]

evaluate:
  - {task: [probe, retrieval, projection], dataset: modelnet40}
  - {task: finetune, dataset: [modelnet40, scanobjectnn-bg, scanobjectnn-only, scanobjectnn-hardest]}
  - {task: fewshot, dataset: modelnet40, ways: [5, 10], shots: [10, 20]}
  - {task: partseg, dataset: shapenetpart}
  - {task: partseg, dataset: densepoint, labels: [0.01, 0.1]}

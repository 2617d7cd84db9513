# Every encoder under every pretext on every dataset, at one budget. Add seeds with seed=[0,1,2].
encoder: [pointnet, pointnet-plain, pointnet2, dgcnn, pointmlp-elite, transformer, transformer-base, pointmlp, surfelnet]
pretext: [simsiam, byol, mae, colorize, simclr, swav, jepa, asymdsd, none]
dataset: [shapenet55, simpleshape-10k, simpleshape-100k, simpleshape-1m, composite-1m, densepoint, scannet]
seed: 0
points: 1024
train: {steps: 100000, batch_size: 128}

evaluate:
  - {task: [probe, retrieval, projection], dataset: modelnet40}
  - {task: finetune, dataset: [modelnet40, scanobjectnn-bg, scanobjectnn-only, scanobjectnn-hardest]}
  - {task: fewshot, dataset: modelnet40, ways: [5, 10], shots: [10, 20]}
  - {task: partseg, dataset: shapenetpart}
  - {task: partseg, dataset: densepoint, labels: [0.01, 0.1]}

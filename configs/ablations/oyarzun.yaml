# The tables of Oyarzun's thesis (2024), with its recipes and three seeds.
dataset: shapenet55
seed: [0, 1, 2]
train: {epochs: 300, batch_size: 128}

grids:
  # Tables 8.1 to 8.10. The thesis's code masked by dropping random points.
  - encoder: [pointnet, pointnet-plain, {name: dgcnn, neighbours: 40}, pointmlp, pointmlp-elite]
    pretext: {name: [simsiam, byol, none], mask: dropout}
  # With `token`, this is the thesis's Transformer(TM).
  - encoder: transformer
    pretext: {name: [simsiam, byol, none], mask: [dropout, token]}
  # Tables 8.11 to 8.16: Point-MAE on real and on generated shapes.
  - encoder: transformer
    pretext: mae
    dataset:
      [shapenet55, simpleshape-1k, simpleshape-5k, simpleshape-10k, simpleshape-15k, simpleshape-50k, simpleshape-100k]

evaluate:
  - {task: [probe, retrieval, projection], dataset: modelnet40}
  - {task: finetune, dataset: [modelnet40, scanobjectnn-bg, scanobjectnn-only, scanobjectnn-hardest]}
  - {task: fewshot, dataset: modelnet40, ways: [5, 10], shots: [10, 20]}
  - {task: partseg, dataset: shapenetpart}

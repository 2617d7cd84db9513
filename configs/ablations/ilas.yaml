# The tables of Ilas's thesis (2021): colorization, then part segmentation with ever fewer labels.
# The recipes of `colorize`, and of `partseg` on DensePoint, are that thesis's by default.
encoder: [pointnet, pointnet2]
pretext: [colorize, none]
dataset: [densepoint, scannet]
seed: [0, 1, 2]

exclude:
  - {encoder: pointnet2, dataset: scannet}

evaluate:
  - {task: partseg, dataset: densepoint, labels: [0.01, 0.02, 0.1, 0.2, 0.3, 0.5, 1]}
  - {task: partseg, dataset: densepoint, multitask: true}

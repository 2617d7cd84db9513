# Can generated shapes alone make a good encoder? Generator × pretext × encoder, at equal samples seen.
# Tune with evaluate.split=validation, which never reads the test shapes.
encoder: [pointnet-plain, dgcnn, transformer]
pretext: [simsiam, byol, mae, simclr, swav, jepa, mae+simclr:0.01, none]
dataset: [simpleshape-100k, composite-100k]
seed: [0, 1, 2]
train: {steps: 8000, batch_size: 128}

evaluate:
  - {task: [probe, retrieval], dataset: modelnet40}

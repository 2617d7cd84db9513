# Pretrain on generated shapes, continue on real ones, and set a published checkpoint beside both.
encoder: transformer
pretext: mae
dataset: simpleshape-100k
train: {steps: 20000, schedule: hold, snapshots: 4}
then:
  dataset: modelnet40
  train: {steps: 5000}
model: point-mae
evaluate:
  - {task: probe, dataset: modelnet40, snapshots: true}

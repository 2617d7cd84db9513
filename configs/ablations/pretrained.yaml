# Makes the model `pretrained` again, which is the run of seed 0, exported with `ssl3d export`.
# A seed takes a quarter of an hour on one core that has bf16. On an older CPU, add train.precision=fp32.
encoder: {name: surfelnet, width: 128}
pretext: {name: simclr, preset: small, mask: "off", rotate: up, stretch: 1.45, cut: 0.25, mirror: true, warp: 0.3}
dataset: composite-100k
seed: [0, 1, 2]
train: {steps: 1800, batch_size: 128, lr: 4e-3, precision: bf16}
monitor: {every: 0}

evaluate:
  - {task: [probe, retrieval], dataset: modelnet40}

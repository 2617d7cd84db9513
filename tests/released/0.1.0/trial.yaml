encoder: {name: pointnet-plain, preset: tiny}
pretext: {name: [byol, none], preset: tiny}
dataset: packed+generated
train: {steps: 4, batch_size: 4}
evaluate:
  - {task: probe, dataset: packed}
  - {task: finetune, dataset: packed, train: {steps: 2, batch_size: 4}}

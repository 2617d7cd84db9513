encoder: {name: pointnet-plain, preset: tiny}
pretext: {name: byol, preset: tiny}
inputs: xyz+rgb+normals+intensity+size
dataset: packed
train: {steps: 4, batch_size: 4, schedule: hold, warmup_steps: 1, snapshots: 2}
then: {train: {schedule: cosine, warmup_steps: 200}}
evaluate: [{task: probe, dataset: packed, snapshots: true}]

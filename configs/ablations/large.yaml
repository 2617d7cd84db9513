# The two costliest encoders on several nodes. Up to 16 GPUs can each take whole micro-batches.
encoder: [transformer-large, pointmlp]
pretext: [mae, jepa, byol, none]
dataset: [shapenet55, composite-1m]
train: {steps: 100000, batch_size: 512, micro_batch_size: 32}

# Where the cluster file does not say otherwise.
cluster: {nodes: 2, gpus: 4}

evaluate:
  - {task: [probe, retrieval], dataset: modelnet40}
  - {task: finetune, dataset: [modelnet40, scanobjectnn-hardest]}
  - {task: fewshot, dataset: modelnet40, ways: 5, shots: 10}
  - {task: partseg, dataset: shapenetpart}

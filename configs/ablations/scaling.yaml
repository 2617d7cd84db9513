# Do more generated shapes help? Every run sees the same number of samples, and each dataset is the
# start of the next.
encoder: transformer
pretext: [mae, none]
dataset: [simpleshape-1k, simpleshape-10k, simpleshape-100k, simpleshape-1m, simpleshape-10m]
seed: [0, 1, 2]
train: {steps: 100000, batch_size: 128}

evaluate:
  - {task: [probe, retrieval], dataset: modelnet40}
  - {task: finetune, dataset: [modelnet40, scanobjectnn-hardest]}
  - {task: fewshot, dataset: modelnet40, ways: 5, shots: 10}
  - {task: partseg, dataset: shapenetpart}

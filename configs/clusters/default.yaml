# What a file leaves open is fitted to the cluster: a partition that has GPUs, and one GPU, 4 CPUs,
# 24 GB and 4 hours a job, or less where the partition has less. example.yaml shows the other keys.
parallel: 32

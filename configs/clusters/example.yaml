# Copy this file, keep what your site needs, and check it with: ssl3d doctor --cluster FILE
partition: gpu
account: my-project
qos: normal
constraint: a100
time: "12:00:00"  # a job that reaches it saves and requeues itself
cpus: 8           # for each GPU
memory: 48        # GB for each GPU
parallel: 16      # jobs of one array at once
max_jobs: 500     # jobs in the queue
setup:
  - module load gcc
options: {mail-type: FAIL}

# Pretraining jobs take one GPU, except:
encoders:
  pointmlp: {gpus: 4}
  transformer-base: {gpus: 2}
  transformer-large: {nodes: 2, gpus: 4}

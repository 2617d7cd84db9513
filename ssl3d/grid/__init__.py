"""From an ablation file to finished runs. `launch` drives the packages, in this order:

plan          reads the ablation, checks its runs and evaluations, and finds those that are left to do
local, slurm  the two launchers, which start a job for that work
jobs          what a job is, and what its process does
watch         status, logs and cancelling, none of which imports torch
"""

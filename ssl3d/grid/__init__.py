"""From an ablation file to finished runs.

ablation -> planning -> jobs -> local | submission -> work        `launch` drives these
batches, slurm -> status, control                                 these need no torch
"""

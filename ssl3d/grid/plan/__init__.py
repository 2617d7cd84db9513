"""From an ablation file to checked runs and evaluations, and the jobs that they still need."""

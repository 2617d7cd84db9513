"""Following and stopping jobs. Nothing here imports torch."""

"""What takes the space of a workspace, and removing it. Nothing here imports torch."""

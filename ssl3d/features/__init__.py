"""From shapes to a model's features: what evaluation and inference share. Nothing here trains."""

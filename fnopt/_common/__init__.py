"""What several packages need. Nothing here knows of optimizers, checkpoints or file formats."""

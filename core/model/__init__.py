"""Model configs, checkpoints and how ranks share them."""

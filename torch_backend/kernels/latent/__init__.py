"""Latent attention. `ops.latent` has the shapes."""

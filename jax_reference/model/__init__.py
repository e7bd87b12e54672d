"""The transformer and its layers. Activations are held in float64; see `ieee`."""

"""The model on a mesh: which part of each weight a device holds, and the collectives between the devices."""

"""The embedding, and the steps of a softmax, over a vocabulary that is split between the ranks."""

"""`samesum doctor`: what a node has, whether our collectives are right on it, and how fast they are."""

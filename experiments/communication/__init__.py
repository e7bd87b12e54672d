"""Studies of what communication between ranks costs, and of how much of it overlap hides."""

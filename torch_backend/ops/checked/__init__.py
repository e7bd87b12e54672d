"""The ops as users call them, with their arguments checked. The passes know these."""

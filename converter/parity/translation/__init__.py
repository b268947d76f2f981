"""Translation: whether the candidate is the same function as the reference, piece by piece."""

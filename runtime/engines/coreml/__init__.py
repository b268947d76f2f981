"""Apple's Core ML runtime, and where it would run each op."""

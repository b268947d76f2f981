"""Core ML files: reading them into the IR anywhere, and running them natively on a Mac."""

"""Core AI's `.aimodel`, of which only the interface can be read."""

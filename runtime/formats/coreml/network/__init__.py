"""NeuralNetwork models, the older format: their layers, read by way of the MIL ops."""

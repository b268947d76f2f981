"""What an app sees of a model: images, classes and sizes."""

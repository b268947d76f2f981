"""Reading and running models; the batch-norm layer; training."""

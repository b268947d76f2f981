"""The batch-norm layer, its weights and its optimisers."""

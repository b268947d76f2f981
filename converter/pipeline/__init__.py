"""The settings of a conversion, the order of its passes, and its check."""

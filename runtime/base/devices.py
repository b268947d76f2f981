"""The names of the devices that a model can be run on."""

DEVICES = ("auto", "cpu", "gpu", "ane", "cuda")

"""Reading Core ML files into the IR, on any system."""

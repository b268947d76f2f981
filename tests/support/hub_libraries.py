"""timm and transformers, beside any build of PyTorch.

Both import torchvision, whose compiled ops load only beside the build that it was made for. Its
import then fails for want of their declarations, though no classifier calls them.
"""

import importlib
import sys

from tools import need


def hub_libraries():
    torch = need("torch")
    try:
        importlib.import_module("torchvision")
    except RuntimeError:
        for name in [name for name in sys.modules if name.startswith("torchvision")]:
            del sys.modules[name]
        for op in ("nms", "qnms"):
            schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            torch.library.define(f"torchvision::{op}", schema)
    except ImportError:
        pass
    need("torchvision")
    return need("timm"), need("transformers")

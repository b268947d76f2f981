"""What coremltools makes from PyTorch, in both formats, against PyTorch."""

import functools
import warnings

import numpy as np
import pytest
from coreml_files import ct, emulate, noise, op_types, save_converted
from tools import need

torch = need("torch")
nn, F = torch.nn, torch.nn.functional


class Branches(nn.Module):
    """Applies each of several modules or functions to the same input."""

    def __init__(self, *branches):
        super().__init__()
        self.owned = nn.ModuleList(b for b in branches if isinstance(b, nn.Module))
        self.branches = branches

    def forward(self, x):
        return tuple(branch(x) for branch in self.branches)


class First(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)[0]


def classifier():
    return Branches(
        nn.Sequential(
            nn.BatchNorm2d(4),
            nn.Conv2d(4, 8, 3, stride=2, padding=1),
            nn.BatchNorm2d(8),
            nn.Hardswish(),
            nn.Conv2d(8, 8, 3, padding="same", groups=8),
            nn.ReLU6(),
            nn.BatchNorm2d(8, eps=0.1),
            nn.SiLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(8, 5),
            nn.BatchNorm1d(5),
            nn.Softmax(1),
        )
    )


def windows():
    return Branches(
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(2, 0), dilation=(2, 1), groups=2),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
        nn.ConvTranspose2d(4, 2, (4, 2), stride=(2, 3), padding=(1, 0)),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.MaxPool2d(2, 2, padding=1, ceil_mode=True),
        nn.AvgPool2d(3, 2, padding=1, ceil_mode=True),
        nn.AvgPool2d(3, 2, padding=1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(2, ceil_mode=True),
        nn.InstanceNorm2d(4, affine=True),
        nn.GroupNorm(2, 4),
        nn.LocalResponseNorm(3, alpha=0.5, k=2),
        nn.PReLU(4),
        nn.PixelShuffle(2),
        nn.Upsample(scale_factor=2),
        nn.Upsample(size=(13, 7), mode="bilinear"),
        nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
    )


def sequences():
    return Branches(
        nn.Sequential(nn.Conv1d(4, 6, 3, stride=2), nn.BatchNorm1d(6), nn.ELU(), nn.MaxPool1d(2)),
        nn.ConvTranspose1d(4, 2, 3, stride=2),
        nn.Sequential(nn.LayerNorm(10), nn.Linear(10, 3), nn.GELU()),
        First(nn.LSTM(10, 3, bidirectional=True)),
        nn.Sequential(nn.Tanh(), First(nn.RNN(10, 3))),
        lambda x: F.scaled_dot_product_attention(x, x, x),
    )


def volumes():
    return Branches(
        nn.Sequential(nn.Conv3d(4, 6, 3, padding=1, groups=2), nn.BatchNorm3d(6), nn.MaxPool3d(2)),
        nn.ConvTranspose3d(4, 2, 2, stride=(1, 2, 2)),
        nn.AvgPool3d(2, 1, padding=1),
    )


def traced(make, x):
    torch.manual_seed(0)
    module = make().eval()
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 1:  # Default statistics would make the norms almost identities.
            tensor.uniform_(0.5, 2) if "var" in name else tensor.normal_()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.trace(module, torch.from_numpy(x))


def check(path, module, x, limit=1e-5):
    expected = [y.detach().numpy() for y in module(torch.from_numpy(x))]
    for number, (got, wanted) in enumerate(zip(emulate(path, {"x": x}), expected, strict=True)):
        assert got.shape == wanted.shape, number
        assert np.linalg.norm(got - wanted) < limit * np.linalg.norm(wanted), number


@pytest.mark.parametrize("suffix", [".mlpackage", ".mlmodel"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (classifier, (2, 4, 9, 10)),
        (windows, (2, 4, 9, 10)),
        (sequences, (2, 4, 10)),
        (volumes, (1, 4, 4, 5, 6)),
    ],
)
def test_matches_pytorch(tmp_path, make, shape, suffix):
    x = noise(*shape)
    module = traced(make, x)
    path = save_converted(
        tmp_path / f"m{suffix}", module, "iOS18", inputs=[ct.TensorType("x", shape)]
    )
    check(path, module, x)


def test_fractional_nearest_upsampling_and_grid_sampling(tmp_path):
    """Only for packages: the older format has neither."""
    x, grid = noise(1, 2, 9, 10), torch.from_numpy(noise(1, 3, 4, 2))
    samplers = [
        functools.partial(F.grid_sample, grid=grid, padding_mode=padding, align_corners=align)
        for padding in ("zeros", "border", "reflection")
        for align in (False, True)
    ]
    module = traced(lambda: Branches(nn.Upsample(size=(13, 7)), *samplers), x)
    path = save_converted(tmp_path / "m.mlpackage", module, inputs=[ct.TensorType("x", x.shape)])
    check(path, module, x)


def test_a_default_conversion_is_float16_and_keeps_its_norms(tmp_path):
    x = noise(2, 4, 9, 10)
    module = traced(classifier, x)
    options = {"inputs": [ct.TensorType("x", x.shape)], "compute_precision": None}
    path = save_converted(tmp_path / "m.mlpackage", module, "iOS15", **options)

    check(path, module, x, 1e-2)
    assert {"Cast", "BatchNormalization"} <= set(op_types(path))


@pytest.mark.parametrize("suffix", [".mlpackage", ".mlmodel"])
def test_flexible_sizes_run_at_each_size(tmp_path, suffix):
    def make():
        up = nn.Sequential(nn.Conv2d(4, 4, 3, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear"))
        return Branches(classifier().branches[0], up, lambda x: x.flatten(2).transpose(1, 2))

    module = traced(make, noise(1, 4, 8, 8))
    shape = (ct.RangeDim(1, 4), 4, ct.RangeDim(4, 32, default=8), ct.RangeDim(4, 32, default=8))
    path = save_converted(tmp_path / f"m{suffix}", module, inputs=[ct.TensorType("x", shape)])

    check(path, module, noise(1, 4, 8, 8))
    check(path, module, noise(3, 4, 11, 6))

import tracemalloc
import zipfile

import numpy as np
import pytest

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.interface import ImageSpec, TensorSpec
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import read_labels, read_samples, row_names

FLOAT = np.dtype(np.float32)
PICTURE = TensorSpec("x", FLOAT, ("n", 3, 4, 5))
X = np.random.default_rng(0).standard_normal((7, 3, 4, 5))


def saved(folder, how, array):
    path = folder / ("s.npy" if how == "save" else "s.npz")
    np.save(path, array) if how == "save" else getattr(np, how)(path, x=array, spare=np.arange(3))
    return path


@pytest.mark.parametrize("how", ["save", "savez", "savez_compressed"])
@pytest.mark.parametrize("array", [X, X.astype(">f4"), np.asfortranarray(X)], ids="CBF")
def test_rows_in_any_order_equal_numpy_indexing(tmp_path, how, array):
    rows = read_samples(saved(tmp_path, how, array), [PICTURE])["x"]
    rng = np.random.default_rng(1)
    onward = [slice(0, 2), slice(2, 4), np.array([5]), slice(0, 3), ..., slice(5, 99), slice(9, 9)]
    shuffled = [rng.integers(-7, 7, size) for size in (1, 3, 9, 0)]

    for index in [*onward, *shuffled, slice(None, None, -2), 3, ...]:
        np.testing.assert_array_equal(rows[index], X.astype(FLOAT)[index], strict=True)


@pytest.mark.parametrize("how", ["save", "savez", "savez_compressed"])
def test_memory_does_not_grow_with_the_samples(tmp_path, how):
    path = saved(tmp_path, how, np.zeros((600, 2**14), np.float32))  # 39 MB
    tracemalloc.start()
    rows = read_samples(path, [TensorSpec("x", FLOAT, (None, 2**14))])["x"]
    for batch in (*np.split(np.arange(600), 75), *np.split(np.arange(600)[::-1], 75)):
        assert rows[batch].shape == (8, 2**14)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 8e6


@pytest.mark.parametrize(
    ("wanted", "given", "result"),
    [
        ((1, 3, 4, 5), (7, 3, 4, 5), (7, 3, 4, 5)),
        ((1, 3, 4, 5), (3, 4, 5), (1, 3, 4, 5)),
        (("n", 3, "h", "w"), (3, 8, 9), (1, 3, 8, 9)),
        ((3, 4, 5), (7, 3, 4, 5), (7, 3, 4, 5)),
        (("n", 1, 4, 5), (7, 4, 5), (7, 1, 4, 5)),
        (("n", 1, 4, 5), (4, 5), (1, 1, 4, 5)),
        (("n", 4, 5, 1), (7, 4, 5), (7, 4, 5, 1)),
        (("n", 1, 4, 5), (7, 4, 5, 1), (7, 1, 4, 5)),
        (("n", 6), (6,), (1, 6)),
        ((), (), ()),
        ((1,), (), (1,)),
        (None, (2, 2), (2, 2)),
    ],
)
def test_missing_axes_are_added(tmp_path, wanted, given, result):
    array = np.random.default_rng(0).standard_normal(given)
    rows = read_samples(saved(tmp_path, "save", array), [TensorSpec("x", FLOAT, wanted)])["x"]

    np.testing.assert_array_equal(rows[...], array.reshape(result).astype(FLOAT), strict=True)


def test_arrays_are_found_by_name_alias_or_position(tmp_path):
    specs = [TensorSpec("a:0", FLOAT, (1,), alias="a_0"), TensorSpec("b", FLOAT, (1,))]
    np.savez(tmp_path / "named.npz", b=[2], a_0=[1], notes=np.array([{}], object))
    np.savez(tmp_path / "bare.npz", [1], [2])

    for source in (tmp_path / "named.npz", tmp_path / "bare.npz", {"a:0": [1], "b": [2]}):
        samples = read_samples(source, specs)
        assert {name: rows[...].item() for name, rows in samples.items()} == {"a:0": 1, "b": 2}


def with_value(value):
    array = X.copy()
    array[4, 1, 2, 3] = value
    return array


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"image": X}, "no array named 'x', only 'image'"),
        ({"x": X.transpose(0, 2, 3, 1)}, r"channels-last .* moveaxis|moveaxis\(array, -1, 1\)"),
        ({"x": X[0].transpose(1, 2, 0)}, r"channels-last.*moveaxis\(array, -1, 0\)"),
        ({"x": X[..., :2]}, r"shape \[7, 3, 4, 2\], but the model takes x: float32 \[n, 3, 4, 5\]"),
        ({"x": X[:0]}, "no samples"),
        ({"x": with_value(np.nan)}, "Sample 4 .* NaN"),
        ({"x": with_value(np.inf)}, "Sample 4 .* infinity"),
        ({"x": with_value(-1e300)}, "Sample 4 .* beyond float32"),
        ({"x": X.astype(np.uint8)}, "--scale 1/255"),
        ({"x": X.astype(complex)}, "complex128"),
        ({"x": X.astype(str)}, "holds <U"),
        ({"x": X.astype(object)}, "could run code"),
    ],
)
def test_unfit_arrays_are_refused_with_the_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "s.npz", **arrays)
    with pytest.raises(NormfoldError, match=cause) as error:
        read_samples(tmp_path / "s.npz", [PICTURE])["x"][...]
    assert "s.npz" in str(error.value)


def test_integer_inputs_take_only_what_they_can_hold():
    spec = TensorSpec("ids", np.dtype(np.int32), (None,))
    assert read_samples(np.array([1.0, 7.0]), [spec])["ids"][...].tolist() == [1, 7]
    for wrong in ([0.5], [2**31], [np.nan]):
        with pytest.raises(NormfoldError, match="int32 cannot represent"):
            read_samples(np.array(wrong), [spec])["ids"][...]


def test_bytes_are_scaled_as_told_and_only_where_they_are_pictures():
    pixels = np.random.default_rng(0).integers(0, 256, X.shape, np.uint8)
    options = ImageOptions(scale=1 / 255, mean=(0.1, 0.2, 0.3), std=(0.5,))
    size = TensorSpec("size", FLOAT, ("n", 2))

    samples = read_samples({"x": pixels, "size": [[4, 5]]}, [PICTURE, size], options)

    expected = (pixels / 255 - np.array([0.1, 0.2, 0.3])[:, None, None]) / 0.5
    np.testing.assert_allclose(samples["x"][...], expected, atol=1e-6)
    assert samples["size"][...].tolist() == [[4, 5]]
    image = TensorSpec("x", FLOAT, PICTURE.shape, image=ImageSpec("RGB", (1,) * 3, (0,) * 3))
    np.testing.assert_array_equal(read_samples(pixels, [image])["x"][...], pixels)


def test_a_matrix_is_scaled_by_column_and_a_batch_is_never_taken_for_channels():
    table, options = np.arange(6.0).reshape(2, 3), ImageOptions(scale=2, mean=(1, 2, 3))

    rows = read_samples(table, [TensorSpec("x", FLOAT, ("n", 3))], options)["x"]

    np.testing.assert_array_equal(rows[...], table * 2 - [1, 2, 3])
    with pytest.raises(NormfoldError, match="--mean has 3 values"):
        read_samples(np.ones((3, 5, 7)), [TensorSpec("x", FLOAT, ("n", 5, 7))], options)


@pytest.mark.parametrize("how", ["savez", "savez_compressed"])
def test_a_changed_byte_is_noticed(tmp_path, how):
    path = saved(tmp_path, how, np.tile(X, (40, 1, 1, 1)) + np.arange(280)[:, None, None, None])
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)

    with pytest.raises(NormfoldError, match="damaged"):
        read_samples(path, [PICTURE])["x"][...]


def test_a_header_cannot_claim_more_than_the_file_holds(tmp_path):
    with zipfile.ZipFile(tmp_path / "s.npz", "w") as archive, archive.open("x.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 3, 4, 5)}
        np.lib.format.write_array_header_1_0(member, header)

    with pytest.raises(NormfoldError, match="truncated"):
        read_samples(tmp_path / "s.npz", [PICTURE])


def test_a_folder_of_arrays_is_joined_in_name_order(tmp_path):
    np.savez(tmp_path / "b.npz", x=X[1:], label=np.arange(1, 7))
    np.savez(tmp_path / "a.npz", x=X[0], label=0)
    (tmp_path / "notes.txt").write_text("stray")

    samples = read_samples(tmp_path, [PICTURE])

    order = np.array([6, 0, 2])
    np.testing.assert_array_equal(samples["x"][order], X[order].astype(FLOAT))
    assert row_names(samples) == ["a.npz", *["b.npz"] * 6]
    assert read_labels(tmp_path, "label")[0][order].tolist() == [6, 0, 2]


def test_labels_must_exist_and_be_numbers(tmp_path):
    np.savez(tmp_path / "s.npz", x=X, words=["cat"] * 7)
    with pytest.raises(NormfoldError, match="no array named 'label', only 'x', 'words'"):
        read_labels(tmp_path / "s.npz", "label")
    with pytest.raises(NormfoldError, match="must be numbers"):
        read_labels(tmp_path / "s.npz", "words")

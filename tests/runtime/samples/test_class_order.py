import numpy as np
import pytest
from PIL import Image
from tuning_models import save

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.samples.class_order import check_class_order, samples_to_predict
from normfold.runtime.samples.folders import ClassFolders


def is_refused(labels, predictions):
    folders = ClassFolders({f"c{n}": n for n in range(labels.max() + 1)}, "order")
    picked = samples_to_predict(labels)
    try:
        check_class_order(folders, labels[picked], [predictions[picked]])
    except NormfoldError:
        return True
    return False


def predicted(truth, accuracy, rng):
    guesses = rng.integers(truth.max() + 1, size=len(truth))
    return np.where(rng.random(len(truth)) < accuracy, truth, guesses)


@pytest.mark.parametrize(("classes", "each"), [(2, 32), (3, 32), (10, 20), (1000, 4)])
def test_another_order_is_noticed(classes, each):
    rng, labels = np.random.default_rng(0), np.arange(classes).repeat(each)
    assert is_refused(labels, predicted((labels + 1) % classes, 0.8, rng))


def test_so_is_one_swap_among_many_classes():
    labels = np.arange(50).repeat(20)
    truth = np.where(labels < 2, 1 - labels, labels)
    assert is_refused(labels, predicted(truth, 0.8, np.random.default_rng(0)))


@pytest.mark.parametrize("accuracy", [0, 0.2, 0.9])
@pytest.mark.parametrize(
    ("classes", "each"), [(2, 4), (2, 32), (3, 8), (10, 32), (300, 1), (300, 2)]
)
def test_a_weak_model_is_not_refused(classes, each, accuracy):
    rng, labels = np.random.default_rng(0), np.arange(classes).repeat(each)
    assert not any(is_refused(labels, predicted(labels, accuracy, rng)) for _ in range(20))


def test_nor_is_one_that_always_gives_the_same_answer():
    labels = np.repeat([0, 1], [100, 3])
    assert not is_refused(labels, np.ones_like(labels))


class TestTrain:
    """The model's outputs are red, green and blue, which is not their sorted order."""

    @pytest.fixture
    def train(self, cli, tmp_path):
        text = """g (float[N,3,2,2] x) => (float[N,3] y) {
            a = Mul(x, gain)  b = Norm(a, n)  c = GlobalAveragePool(b)  y = Flatten(c)
        }"""
        model = save(tmp_path / "m.onnx", text, n=3, gain=np.float32(10))
        rng, data = np.random.default_rng(0), tmp_path / "data"

        def call(names, *flags):
            for channel, name in enumerate(names):
                (data / name).mkdir(parents=True, exist_ok=True)
                for index in range(8):
                    pixels = rng.integers(60, size=(2, 2, 3), dtype=np.uint8)
                    pixels[..., channel % 3] += 150
                    Image.fromarray(pixels).save(data / name / f"{index}.png")
            return cli("train", model, "--inputs", data, "-o", tmp_path / "o.onnx", *flags)

        return call

    def test_a_contradicted_order_is_refused_until_the_classes_are_given(self, train, tmp_path):
        names, classes = ["red", "green", "blue"], tmp_path / "classes.txt"
        result = train(names)
        assert result.exit_code == 2 and not (tmp_path / "o.onnx").exists()
        assert "'blue' would be output 0, but 8 of 8 samples give 2" in result.stderr

        classes.write_text("\n".join(names))
        report = train(names, "--classes", classes, "--json").json
        outputs = {"red": 0, "green": 1, "blue": 2}
        assert report["class_folders"] == {"outputs": outputs, "matched_by": "name"}
        assert report["epochs"][0]["accuracy"] == 1

        classes.write_text("\n".join([*names, "grey"]))
        assert "4 class names, but the model has 3" in train(names, "--classes", classes).stderr

    def test_a_sorted_order_that_fits_is_shown(self, train):
        assert "by sorted order: a = 0, b = 1, c = 2" in train("abc").stdout

    @pytest.mark.parametrize("names", ["ab", "abcd"])
    def test_another_count_is_refused(self, train, names):
        result = train(names)
        assert result.exit_code == 2
        assert f"{len(names)} class folders, but the model has 3" in result.stderr

"""How well `train --params head` teaches ResNet-18 bird, dog and snake, with no other flag.

    python benchmarks/training_head.py ZOO/resnet18.onnx PHOTOS

fixtures/make_zoo.py writes the model. PHOTOS has one JPEG for each of ImageNet's 1,000 classes, in
their order, so every unseen photograph shows a breed or species that the head was not taught.
Each draw takes 14 photographs of each class to learn from, and up to 25 others to score.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

import normfold

CLASSES = {
    "bird": [*range(7, 25), *range(80, 101), *range(127, 147)],
    "dog": range(151, 269),
    "snake": range(52, 69),
}
TAUGHT, UNSEEN = 14, 25


def draw(photos, folder, seed):
    rng = np.random.default_rng(seed)
    for name, numbers in CLASSES.items():
        picked = rng.permutation(numbers)
        for part, chosen in (("taught", picked[:TAUGHT]), ("unseen", picked[TAUGHT:][:UNSEEN])):
            (place := folder / part / name).mkdir(parents=True)
            for number in chosen:
                shutil.copy(photos[number], place)
    return folder / "taught", folder / "unseen"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--draws", type=int, default=3)
    args = parser.parse_args()
    photos = sorted(p for p in args.photos.iterdir() if p.suffix.lower() in (".jpg", ".jpeg"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folded, out = folder / "folded.onnx", folder / "out.onnx"
        normfold.convert(args.model, folded, check=False)
        print("| ResNet-18 | Draw | Cross-validated | Unseen | Chosen |\n|---|--:|--:|--:|---|")
        for seed in range(args.draws):
            taught, unseen = draw(photos, folder / str(seed), seed)
            for title, model in (("with its norms", args.model), ("folded", folded)):
                head = normfold.train(model, out, inputs=taught, params="head", check=False).head
                [score] = normfold.evaluate(out, inputs=unseen).models
                cells = f"{head.accuracy:.1%} | {score.top1:.1%} | `{head.preprocessing}`"
                print(f"| {title} | {seed} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

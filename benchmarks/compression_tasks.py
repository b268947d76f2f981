"""What `--bits` does to a face detector and to a sentence encoder.

    uv run python benchmarks/compression_tasks.py --faces MODEL PHOTOS --sentences MODEL

The detector is UltraFace's version-RFB-320.onnx. It is compressed with no samples, and run on 128
of the photographs that benchmarks/compression.py uses. A face has a score above 0.7, and is the
same if the boxes overlap by half. The encoder is Xenova/all-MiniLM-L6-v2's onnx/model.onnx, whose
tokeniser is fetched. It is calibrated on 125 sentences of Python's own documentation, and scored on
200 more by the cosine between its mean embeddings and the source's. Packages run in emulation.
"""

import argparse
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image

import normfold

SURE, LENGTH = 0.7, 32
PHOTOS = [*range(400, 900, 4), 981, 982, 983]  # Classes of things that people hold and wear.


def overlaps(box, boxes):
    sides = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
    shared = sides.clip(0).prod(axis=1)
    return shared / ((box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - shared)


def faces(path, pictures):
    session, found = normfold.load(path, device="cpu"), []
    for picture in pictures:
        results = session.run({"input": picture[None]})
        scores, boxes, kept = results["scores"][0, :, 1], results["boxes"][0], []
        for index in np.argsort(-scores)[: np.sum(scores > SURE)]:
            if overlaps(boxes[index], boxes[kept]).max(initial=0) < 0.3:
                kept.append(index)
        found.append(boxes[kept])
    return found


def unmatched(ours, theirs):
    pairs = zip(ours, theirs, strict=True)
    return sum(overlaps(box, b).max(initial=0) < 0.5 for a, b in pairs for box in a)


def compressed(source, folder, bits, **flags):
    path, options = folder / "m.mlpackage", normfold.CoreMLOptions(minimum_os="iOS18")
    (report,) = normfold.convert(
        source, path, bits=bits, coreml=options, check=False, **flags
    ).outputs
    loss = max(report.compression.losses, key=lambda loss: loss.loss)
    return path, f"--bits {bits}: {report.size:,} bytes, loss {loss.loss:.2g} (limit {loss.limit})"


def face_rows(source, photos, folder, widths):
    files = sorted(photos.glob("*.JPEG"))
    images = (Image.open(files[i]).convert("RGB").resize((320, 240)) for i in PHOTOS)
    pictures = [
        np.ascontiguousarray((np.float32(x).transpose(2, 0, 1) - 127) / 128) for x in images
    ]
    exact = faces(source, pictures)
    for bits in widths:
        path, line = compressed(source, folder, bits)
        found = faces(path, pictures)
        missed, new = unmatched(exact, found), unmatched(found, exact)
        print(f"faces {line}; of {sum(map(len, exact))}, {missed} missed; {new} new", flush=True)


def sentence_rows(source, folder, widths):
    from tokenizers import Tokenizer

    tokeniser = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
    tokeniser.enable_truncation(LENGTH)
    tokeniser.enable_padding(length=LENGTH)
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,200}\.", text)))
    encoded = tokeniser.encode_batch(np.random.default_rng(0).permutation(sentences)[:325].tolist())
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    arrays = {name: np.array([getattr(x, key) for x in encoded]) for name, key in fields.items()}

    def embeddings(path):
        session, rows = normfold.load(path, device="cpu"), []
        for index in range(125, len(encoded)):
            feeds = {name: array[index : index + 1] for name, array in arrays.items()}
            (tokens,) = session.run(feeds).values()
            rows.append(tokens[0][feeds["attention_mask"][0] > 0].mean(axis=0))
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    exact, samples = embeddings(source), {name: array[:125] for name, array in arrays.items()}
    for bits in widths:
        shapes = dict.fromkeys(arrays, (1, LENGTH))
        path, line = compressed(source, folder, bits, inputs=samples, shape=shapes)
        cosines = np.vecdot(embeddings(path), exact)
        print(
            f"sentences {line}; cosine on {len(cosines)}: mean {cosines.mean():.3f}, "
            f"least {cosines.min():.3f}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faces", type=Path, nargs=2, metavar=("MODEL", "PHOTOS"))
    parser.add_argument("--sentences", type=Path, metavar="MODEL")
    parser.add_argument("--bits", type=int, action="append")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.faces:
            face_rows(*arguments.faces, Path(folder), arguments.bits or [6, 4, 2])
        if arguments.sentences:
            sentence_rows(arguments.sentences, Path(folder), arguments.bits or [6, 4, 2])


if __name__ == "__main__":
    main()

"""Running the `normfold` commands and Python examples of a page of the manual, in order."""

import contextlib
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
from tools import need

BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:uv run )?normfold (.*)$", re.MULTILINE)


def examples(text):
    found = []
    for language, code in BLOCK.findall(text):
        if language == "python":
            found.append(code)
        else:
            lines = COMMAND.findall(code.replace("\\\n", " "))
            found += [shlex.split(line, comments=True) for line in lines]
    return found


def run_examples(text, folder, cli):
    shutil.copytree(Path(__file__).parents[2] / "fixtures", folder / "fixtures")
    rng = np.random.default_rng(0)
    image = rng.random((96, 1, 7, 7), np.float32).repeat(4, axis=2).repeat(4, axis=3)
    np.savez(folder / "samples.npz", image=image, label=rng.integers(0, 10, 96))
    (folder / "classes.txt").write_text("".join(f"garment {n}\n" for n in range(10)))
    names = {}
    with contextlib.chdir(folder):
        for example in examples(text):
            if isinstance(example, str):
                if "import torch" in example:
                    need("torch")
                exec(example, names)
            else:
                result = cli(*example)
                assert result.exit_code == 0, (example, result.stdout, result.stderr)

"""A wide sample of coremltools' own op tests, run on the emulation. Exit 1 if any is wrong.

Usage: python benchmarks/apple_ops.py [--per-test N] [--seed N] [--all]
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))
from apple_ops import judge


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-test", type=int, default=20, help="cases of each test function")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--all", action="store_true", help="also list what was refused or not run")
    options = parser.parse_args()

    rows = judge(options.per_test, options.seed)
    for case, verdict, reason in sorted(rows, key=lambda row: row[1]):
        if verdict == "wrong" or (options.all and verdict != "passed"):
            print(verdict, case, " ".join(reason.split()), sep=" | ")
    counts = Counter(verdict for _, verdict, _ in rows)
    judged = len(rows) - counts["not run"]
    print(f"{judged:,} cases reached the emulation, and {counts['not run']:,} did not")
    for verdict in ("passed", "close", "refused", "wrong"):
        print(f"  {verdict:8}{counts[verdict]:6,} {counts[verdict] / judged:6.1%}")
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Print a Weka ARFF file, such as WISDM_ar_v1.1_transformed.arff, as CSV.

Usage: python arff_to_csv.py FILE.arff > FILE.csv
"""

import re
import sys
from pathlib import Path


def main(path: str) -> None:
    header, rows = re.split(r"(?im)^@data\s*$", Path(path).read_text(encoding="utf-8"))
    print(",".join(re.findall(r'(?im)^@attribute\s+"?(\w+)', header)))
    print(rows.strip())


if __name__ == "__main__":
    main(*sys.argv[1:])

"""`minigrad import`, as a script: python scripts/import_onnx.py MODEL.onnx"""

import sys

from minigrad.cli import main

if __name__ == "__main__":
    sys.exit(main(["import", *sys.argv[1:]]))

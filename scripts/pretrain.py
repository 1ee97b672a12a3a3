"""torchrun [--nproc-per-node N] scripts/pretrain.py [+model=13b] [key=value ...]"""

import sys

from megapack.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])

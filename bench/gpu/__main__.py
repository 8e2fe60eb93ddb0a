import sys

from bench.gpu.runner import main

if __name__ == "__main__":
    sys.exit(main())

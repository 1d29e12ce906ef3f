"""`python -m seqzoo`, which is also how `torchrun -m seqzoo` starts it."""

from seqzoo.cli import main

if __name__ == "__main__":
    main()

"""The entry point of `python -m mtl`, which is equivalent to the `mtl` command."""

from mtl.cli import main

if __name__ == "__main__":
    main()

"""``python -m parerm``."""

from parerm._cli import main

if __name__ == "__main__":
    main(prog_name="parerm")

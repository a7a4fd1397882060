"""The command ``parerm``, which is also ``python -m parerm``."""

import gc


def run() -> None:
    # Imports leave no garbage, and looking for some takes a fifth of their time. See session.
    gc.disable()
    from parerm._cli import main

    main(prog_name="parerm")


if __name__ == "__main__":
    run()

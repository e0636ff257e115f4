"""The `dumpdb` command. Start-up is most of a quick command's time, so the process is set up before any import."""

import gc
import os


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would spin on the cores that read.
    gc.disable()
    from dumpdb.cli import cli

    gc.freeze()
    gc.set_threshold(200_000)
    gc.enable()
    try:
        cli(prog_name="dumpdb")
    finally:
        gc.freeze()  # Spares the collections at exit.


if __name__ == "__main__":
    main()

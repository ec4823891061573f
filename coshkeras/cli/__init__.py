"""The `coshkeras` command: parse the options, call the library and print the results."""

import atexit
import gc
import importlib
import io
import os
import platform
import sys
from collections.abc import Sequence

from coshkeras.cli.parser import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status.

    Args:
        argv: The arguments. If `None`, they are read from `sys.argv`, and process-wide settings
            (oneDNN, garbage collector) are tuned for the command.
    """
    options = build_parser().parse_args(argv)
    options.argv = [*(sys.argv[1:] if argv is None else argv)]
    if argv is None:
        _configure_process()
    if options.command == "export":  # Only TensorFlow converts to every format.
        os.environ["KERAS_BACKEND"] = "tensorflow"
    # These load NumPy, which --help does not need.
    from coshkeras.cli import output
    from coshkeras.cli.options import check_options

    try:
        check_options(options)
        with output.suppress_startup_logs():
            command = importlib.import_module(f"coshkeras.cli.commands.{options.command}")
        with output.report_data_warnings():
            command.run_command(options)
    except BrokenPipeError:
        return 1
    except Exception as error:
        if (message := output.format_error(error, options)) is None:
            raise
        print(f"coshkeras: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\ncoshkeras: interrupted. Repeat the command to resume.", file=sys.stderr)
        return 130
    return 0


def _configure_process() -> None:
    """Apply process-wide settings, which the library must not change for its caller."""
    if platform.machine() in ("x86_64", "AMD64"):  # TensorFlow's default covers newer CPUs only.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Importing Keras creates a million long-lived objects. Scanning them in each collection, and
    # again at exit, would take a quarter of a short command's time.
    gc.set_threshold(5000, 20, 100)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The encoding may not cover every class name.
        sys.stdout.reconfigure(errors="backslashreplace")

"""The command's options. This module imports nothing slow."""

import sys
from argparse import Action, ArgumentError, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable
from typing import Any

import coshkeras

_DATA_HELP = (
    "class directories, a table of labels, an .npz file, IDX files, a TFDS name, or 'sample' "
    "(default)"
)
_MODEL_HELP = "a .keras file, a run directory, or a preset such as shearnet:fashion_mnist"
_FORMAT_HELP = "output format (default: %(default)s)"


class _StoreOnce(Action):
    """Stores an option's value, and does not let a repeated option discard it silently.

    A second path or name is an error, since the user may expect both to be used. A second number
    overrides the first, so that a command line can be extended, and prints a warning.
    """

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, option: str | None = None
    ) -> None:
        provided = vars(namespace).setdefault("provided_options", {})
        previous = provided.get(self.dest, values)
        if previous != values:
            if isinstance(values, str):
                raise ArgumentError(self, f"takes one value. Received: {previous!r} and {values!r}")
            print(f"Warning: {option} {values} overrides {option} {previous}.", file=sys.stderr)
        provided[self.dest] = values
        setattr(namespace, self.dest, values)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="coshkeras", description=coshkeras.__doc__, suggest_on_error=True)
    parser.add_argument("--version", action="version", version=coshkeras.__version__)
    commands = parser.add_subparsers(dest="command", required=True, help="what to do")

    def add_command(name: str, summary: str) -> ArgumentParser:
        command = commands.add_parser(
            name, help=summary, description=summary, suggest_on_error=True
        )
        command.register("action", None, _StoreOnce)  # The action of options that name none.
        return command

    _add_train_options(add_command("train", "train a model and score it on held-out images"))
    _add_tune_options(add_command("tune", "search hyperparameters, then retrain the best trial"))

    add = add_command("evaluate", "score a model on labelled images").add_argument
    add("model", help=f"an exported file, {_MODEL_HELP}")
    add("--data", default="sample", metavar="SOURCE", help=_DATA_HELP)
    _add_column_options(add)
    add("--format", choices=["table", "json"], default="table", help=_FORMAT_HELP)
    add("--out", metavar="DIR", help="output directory for report.html and predictions.csv")

    add = add_command("compare", "test whether models differ in accuracy").add_argument
    add("models", nargs="+", metavar="MODEL", help=f"two or more: an exported file, {_MODEL_HELP}")
    add("--data", metavar="SOURCE", help="labelled images, as for evaluate (default: the runs')")
    add("--format", choices=["table", "json"], default="table", help=_FORMAT_HELP)

    add = add_command("threshold", "copy a two-class model with a new threshold").add_argument
    add("model", help="a run directory or a .keras file")
    add("threshold", type=float, help="the probability from which --positive is predicted")
    add("--positive", metavar="CLASS", help="default: the class of the run's threshold table")
    add("--out", metavar="FILE", help="a new .keras file (default: beside the model)")

    add = add_command("predict", "classify image files").add_argument
    add("model", help=f"an exported file, {_MODEL_HELP}")
    add("paths", nargs="+", metavar="PATH", help="image files, or directories of them")
    add("--format", choices=["table", "csv", "json"], default="table", help=_FORMAT_HELP)
    add("--top", type=int, default=1, metavar="K", help="print the K most probable classes")
    add("--explain", metavar="DIR", help="output directory for an attribution map of each image")
    add(
        "--false-positive-rate",
        type=float,
        metavar="FRACTION",
        help="the fraction of in-distribution images to flag as unfamiliar (default: 0.05)",
    )

    _add_export_options(add_command("export", "convert a model for another runtime, and verify it"))
    add_command("list", "list the models and their pretrained presets")
    return parser


def _add_column_options(add: Callable[..., object]) -> None:
    add("--label-column", metavar="HEADING", help="the table column that holds the classes")
    add("--group-column", metavar="HEADING", help="keep rows with equal values in one split")
    add("--split-column", metavar="HEADING", help="the table column of split names or booleans")


def _add_run_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--data", default="sample", metavar="SOURCE", help=_DATA_HELP)
    add("--image-size", type=int, nargs="+", metavar="N", help="resize to N, or to HEIGHT WIDTH")
    add("--grey", action="store_true", help="convert colour images to greyscale")
    add("--groups", metavar="REGEX", help="keep files whose paths give the same match in one split")
    _add_column_options(add)
    add("--swap-splits", action="store_true", help="exchange the training and test splits")
    add("--train-size", type=int, metavar="N", help="use a stratified sample of N training images")

    add = parser.add_argument_group("budget", "limits on a micro export, such as 56KB").add_argument
    add("--flash", metavar="SIZE", help="for the model array, without the runtime's own code")
    add("--ram", metavar="SIZE", help="for the arena")

    add = parser.add_argument_group("run").add_argument
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a model hyperparameter")
    add("--class-weights", action=BooleanOptionalAction, help="weight classes equally in the loss")
    add("--seed", type=int, default=0, help="random seed (default: %(default)s)")
    add("--out", metavar="DIR", help="output directory (default: a new one under runs/)")
    add("--overwrite", action="store_true", help="replace an earlier run in DIR")


def _add_train_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        metavar="NAME",
        help="a name from `coshkeras list`, or a .keras file (default: a pretrained shearlite)",
    )
    add(
        "--weights",
        metavar="MODEL",
        help=f"fine-tune {_MODEL_HELP}; for the default model, 'synthetic' (commercial use "
        "allowed), 'photos' (non-commercial) or 'none' (random)",
    )
    _add_run_options(parser)

    add = parser.add_argument_group("recipe").add_argument
    add(
        "--recipe",
        choices=["auto", "fast", "thorough", "paper"],
        help="defaults for the recipe and augmentation options; auto chooses them from the data "
        "(default: auto for a shearlite, otherwise fast)",
    )
    add("--epochs", type=int, metavar="N", help="passes over the training images")
    add("--batch-size", type=int, metavar="N", help="images per training step")
    add("--learning-rate", type=float, metavar="RATE", help="peak learning rate")
    add("--weight-decay", type=float, metavar="RATE", help="decoupled weight decay")

    add = parser.add_argument_group("augmentation").add_argument
    add(
        "--augment",
        type=int,
        nargs="?",
        const=2,
        metavar="PIXELS",
        help="maximum random translation (%(const)s if PIXELS is omitted)",
    )
    add("--flip", action=BooleanOptionalAction, help="random horizontal flips")
    add("--flip-vertical", action=BooleanOptionalAction, help="random vertical flips")
    add("--turn", action=BooleanOptionalAction, help="random 90-degree rotations")
    add("--zoom", type=float, metavar="FRACTION", help="scale by a factor of up to 1 + FRACTION")
    add("--crop", type=float, metavar="FRACTION", help="maximum part of each side to crop away")
    add("--gain", type=float, metavar="FRACTION", help="scale brightness by up to 1 + FRACTION")
    add("--erase", type=float, metavar="FRACTION", help="relative side of a randomly erased patch")
    add("--stretch", type=float, metavar="FRACTION", help="maximum relative change of width")
    add("--gamma", type=float, metavar="POWER", help="maximum exponent of random gamma correction")
    add("--blur", type=float, metavar="FRACTION", help="maximum strength of blur or sharpening")

    add = parser.add_argument_group("validation").add_argument
    add("--validation", type=int, metavar="N", help="hold out N training images for validation")
    add("--folds", type=int, metavar="K", help="cross-validate, then train on every image")
    add(
        "--recall",
        type=float,
        metavar="FRACTION",
        help="target recall for the --positive class, of two; sets the decision threshold",
    )
    add("--positive", metavar="CLASS", help="the class for --recall (default: the minority class)")


def _add_tune_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        default="wavpool",
        metavar="NAME",
        help="a name from `coshkeras list`, or auto for train's default (default: %(default)s)",
    )
    add("--trials", type=int, default=29, metavar="N", help="total trials (default: %(default)s)")
    add("--epochs", type=int, metavar="N", help="per trial (default: 20; for auto, as in train)")
    add(
        "--space",
        choices=["default", "paper"],
        default="default",
        help="search space; paper is the WavPool paper's",
    )
    add(
        "--protocol",
        choices=["default", "paper"],
        help="split sizes and final training; paper is the WavPool paper's (default: as --space)",
    )
    add("--workers", type=int, default=1, metavar="N", help="processes that run trials in parallel")
    _add_run_options(parser)
    parser.set_defaults(class_weights=False)


def _add_export_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=_MODEL_HELP)
    formats = ["litert", "micro", "onnx", "saved_model"]
    add("--format", choices=formats, default="litert", help=_FORMAT_HELP)
    add("--int8", action="store_true", help="quantize a litert file (micro is always quantized)")
    add(
        "--target",
        choices=["cpu", "ethos-u"],
        default="cpu",
        help="what runs a micro file (default: %(default)s)",
    )
    add("--data", metavar="SOURCE", help="calibration and verification images (default: the run's)")
    add(
        "--unfamiliar",
        action="store_true",
        help="add the out-of-distribution score as the output `novelty`",
    )
    add("--out", required=True, metavar="FILE", help="output path")
    add("--overwrite", action="store_true", help="replace an earlier export")

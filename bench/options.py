"""The command-line options that choose which model and flags a benchmark's server gets."""

from tests.published import smol_folder
from tests.running import SMOL, serving


def add_server_options(parser):
    parser.add_argument("--model", help=f"a Hugging Face model name, or a folder (default: {SMOL})")
    parser.add_argument("server_flags", nargs="*", metavar="-- FLAG", help="more flags for `stopline serve`")


def serving_as_asked(options, *flags):
    return serving(options.model or smol_folder(), *flags, *options.server_flags)

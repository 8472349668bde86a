"""The command-line options that several benchmarks share."""

import argparse


def parser_for(doc, *, repeats=None, disk=False):
    """Given a default for `repeats`, it has --scale and --repeats. With `disk`, it has --dir."""
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    if repeats:
        parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
        parser.add_argument("--repeats", type=int, default=repeats, help="runs behind each median")
    if disk:
        parser.add_argument("--dir", help="a folder on the disk to measure")
    return parser


def parse_sections(parser, *functions):
    """Returns the functions that the command line names, or else all, and the other arguments."""
    sections = {function.__name__: function for function in functions}
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; default: all")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(sections):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    return [sections[name] for name in args.sections or sections], args

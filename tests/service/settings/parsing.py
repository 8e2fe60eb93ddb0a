"""The settings that a command line and an environment give."""

import argparse

from service.settings import add_flags, read_settings


def parse(*words):
    add_flags(parser := argparse.ArgumentParser())
    return parser.parse_args(list(map(str, words)))


def settings(*words, **environment):
    return read_settings(parse(*words), environment)

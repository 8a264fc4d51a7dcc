"""Holds a command line from the docs or from --help against the real CLI, without running it."""

import re
import shlex

import click

from steptop_tui.cli import DEFAULT, group

_SHELL_OPERATORS = {"|", "||", "&&", "&", ";", ">", ">>", "<", ">&", "(", ")"}


def steptop_calls(line):
    """The arguments of each `steptop` in a line of shell."""
    for inner in re.findall(r"\$\((steptop [^)]*)\)", line):
        yield from steptop_calls(inner)
    lexer = shlex.shlex(
        re.sub(r"\$\([^)]*\)|\b2(?=>)", "", line), posix=True, punctuation_chars=True
    )
    lexer.whitespace_split = True
    commands = [[]]
    for word in lexer:
        commands.append([]) if word in _SHELL_OPERATORS else commands[-1].append(word)
    for words in commands:
        programs = [word.rpartition("/")[2] for word in words]
        if "steptop" in programs and not {"pip", "cd", "git", "uv", "pipx"} & set(programs):
            yield words[programs.index("steptop") + 1 :]


def parse(arguments):
    """The command's name. Raises if it has no such option or takes no such arguments."""
    if {"-h", "--help", "--version"} & set(arguments[:2]):
        return "help"
    bare = not arguments or arguments[0].startswith("-")
    root = click.Context(group)
    name, command, rest = group.resolve_command(root, [DEFAULT] * bare + arguments)
    command.make_context(name, rest, parent=root)
    return name

"""The flag reference, docs/flags.md. `make docs` writes it."""

from deepspeech_tf.cli.main import COMMANDS, command
from deepspeech_tf.config.reference import markdown_table

_INTRODUCTION = """\
# Flag reference

<!-- Generated from the options' definitions by `make docs`. Do not edit. -->

Write `--name value` or `--name=value`. A switch takes `--name`, `--noname`, or `true` or `false` as its value.
A LIST takes commas or spaces, and a repeated flag adds to it.
`--flagfile FILE` reads flags from a file, one a line.

Every flag is also a key of the YAML file that `--config` takes. Defaults give way to the YAML, and the YAML to typed
flags. Relative paths in it start at the current folder, as they do in flags.
"""


def flag_reference() -> str:
    parts = [_INTRODUCTION]
    shown: set[type] = set()
    for each in map(command, COMMANDS):
        parts.append(f"## {each.name}\n\n{each.summary}\n")
        if earlier := [section for section in each.all_sections if section in shown]:
            titles = "; ".join(str(section.__doc__).partition(" (")[0] for section in earlier)
            parts.append(f"It takes these groups from above, as its `--help` lists them: {titles}.\n")
        for section in each.all_sections:
            if section not in shown:
                shown.add(section)
                parts.append(f"### {section.__doc__}\n\n{markdown_table(section)}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(flag_reference(), end="")

"""`--help` and the flag reference, rendered from the options' definitions."""

from collections.abc import Sequence

from deepspeech_tf.config.option import Option, options_of
from deepspeech_tf.console import wrap

_PLACEHOLDERS = {bool: "", int: " N", float: " X", str: " TEXT", tuple: " LIST"}


def _spelling(each: Option) -> str:
    placeholder = " PATH" if each.path and each.kind is str else _PLACEHOLDERS[each.kind]
    return ", ".join(f"--{name}" for name in (each.name, *each.aliases)) + placeholder


def _default(each: Option) -> str:
    if each.default in (None, "", ()) or each.no_effect:
        return ""
    return str(each.default).lower() if each.kind is bool else str(each.default)


def _meaning(each: Option) -> str:
    text = f"No effect: {each.help}" if each.no_effect else each.help
    return f"{text} Values: {each.range}." if each.range else text


def help_text(sections: Sequence[type], leave_out: Sequence[str] = ()) -> str:
    lines = []
    for section in sections:
        lines += ["", f"{section.__doc__}:"]
        for each in (each for each in options_of(section) if each.name not in leave_out):
            lines.append(f"  {_spelling(each)}" + (f"  [{_default(each)}]" if _default(each) else ""))
            lines.append(wrap(_meaning(each), indent=6))
    return "\n".join(lines)


def markdown_table(section: type) -> str:
    rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for each in options_of(section):
        meaning = _meaning(each).replace("|", "\\|").replace("<", "&lt;")
        default = f"`{_default(each)}`" if _default(each) else ""
        rows.append(f"| `{_spelling(each)}` | {default} | {meaning} |")
    return "\n".join(rows)

"""Take what identifies a person or a machine out of text that will be posted in public."""

import contextlib
import getpass
import os
import re
import socket

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|PASS$|KEY|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
# Accounts and hosts with these names identify nobody, and replacing the words would garble the advice.
_COMMON_NAMES = frozenset(
    "root user admin ubuntu debian linux localhost docker nvidia cuda gpu cpu python tensorflow keras "  # noqa: SIM905
    "deepspeech host container machine train test app dev lib usr home workspace doctor".split()
)


def _user_names() -> set[str]:
    names = {os.environ.get(name, "") for name in ("USER", "LOGNAME", "USERNAME", "SUDO_USER")}
    with contextlib.suppress(KeyError, OSError, ImportError):  # a container's user may have no name
        names.add(getpass.getuser())
    return names


def _host_names() -> set[str]:
    names = {socket.gethostname(), os.environ.get("HOSTNAME", "")}
    return names | {name.partition(".")[0] for name in names}


def redact(text: str) -> str:
    # TensorFlow's errors are quoted, and anything can end up in those.
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= 6:
            text = text.replace(value, "<secret>")
    text = re.sub(r"(?<=://)[^/\s@]+@", "<secret>@", text)
    home = os.path.expanduser("~").rstrip("/\\")
    if home:
        text = re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", text)
    # Other people's folders, and Windows's as WSL2 sees them, whose names may hold spaces.
    text = re.sub(r"([/\\](?:home|Users)[/\\])(?:[^/\\:\n]+(?=[/\\])|[\w.-]+)", r"\1<user>", text)
    for names, mask in ((_host_names(), "<host>"), (_user_names(), "<user>")):
        for name in sorted(names, key=len, reverse=True):
            if len(name) > 1 and name.lower() not in _COMMON_NAMES:
                text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", mask, text)
    return re.sub(r"\b(GPU|MIG)-[0-9a-f]{8}[0-9a-f-]*", r"\1-<uuid>", text)

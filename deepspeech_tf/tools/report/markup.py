"""HTML and SVG in which text can only ever be text: all that is not `Markup` is escaped."""

import html
from collections.abc import Iterable, Sequence


class Markup(str):
    """Finished HTML."""


def join(*children: object) -> Markup:
    """Children are markup, text, or lists and generators of them. None is left out."""
    parts: list[str] = []
    for child in children:
        if isinstance(child, Markup):
            parts.append(child)
        elif isinstance(child, Iterable) and not isinstance(child, str):
            parts.append(join(*child))
        elif child is not None:
            parts.append(html.escape(str(child)))
    return Markup("".join(parts))


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`class_` gives class, and `aria_label` aria-label. An attribute that is None is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{join(*children)}</{name}>")


def table(header: Sequence[object], rows: Iterable[Sequence[object]], class_: str = "figures") -> Markup:
    head = tag("thead", tag("tr", (tag("th", cell) for cell in header))) if header else None
    body = (tag("tr", tag("th", first), (tag("td", cell) for cell in rest)) for first, *rest in rows)
    return tag("div", tag("table", head, tag("tbody", body), class_=class_), class_="scroll")


def section(title: str, *children: object) -> Markup | None:
    """None if there is nothing to show."""
    content = join(*children)
    return tag("section", tag("h2", title), content) if content else None


def card(*children: object) -> Markup:
    return tag("div", *children, class_="card")


def note(*children: object) -> Markup:
    return tag("p", *children, class_="note")


def folded(title: str, *children: object) -> Markup:
    return tag("details", tag("summary", title), *children)


def colour(index: int) -> str:
    """The class that gives an element the palette's colour of this index."""
    return f"c{index % 8}"


def keyed(index: int, *label: object) -> Markup:
    return tag("span", tag("i", class_=f"dot {colour(index)}"), *label, class_="key")

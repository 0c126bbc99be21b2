"""Every `Family` that a module of this folder defines is a value of --model."""

import importlib
import pkgutil

from deepspeech_tf.models.family import Family

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]

FAMILIES: dict[str, type[Family]] = {
    member.name: member
    for module in _MODULES
    for member in vars(module).values()
    if isinstance(member, type) and issubclass(member, Family) and "name" in vars(member)
}

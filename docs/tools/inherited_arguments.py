"""Show the arguments that a dataclass inherits. Its docstring gains them at run time."""

from typing import Any

import griffe


class InheritedArguments(griffe.Extension):
    def on_class_instance(self, *, cls: griffe.Class, **_: Any) -> None:
        if any(str(decorator.value) == "inherit_arguments" for decorator in cls.decorators):
            cls.docstring.value = griffe.dynamic_import(cls.path).__doc__

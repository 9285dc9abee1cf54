"""Show `compare` in the API reference. It is made at run time, so its source does not say this."""

import inspect
from typing import Any

import griffe

from lightning_sdr.experiments import compare


class CompareSignature(griffe.Extension):
    def on_module_members(self, *, mod: griffe.Module, **_: Any) -> None:
        if mod.path != compare.__module__:
            return
        parameters = [
            griffe.Parameter(
                one.name,
                annotation=inspect.formatannotation(one.annotation).replace("collections.abc.", ""),
                kind=griffe.ParameterKind[one.kind.name.lower()],
                default=repr(one.default),
            )
            for one in inspect.signature(compare).parameters.values()
        ]
        function = griffe.Function("compare", parameters=griffe.Parameters(*parameters))
        function.docstring = griffe.Docstring(compare.__doc__ or "", parent=function)
        mod.set_member("compare", function)

"""Has Numba turn a function into LLVM code and stop there.

Numba would optimise and assemble each helper, and again within each of its callers. A kernel needs that once.
"""

from __future__ import annotations

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Unassembled(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_specific(self) -> None:
        self._finalized = True
        self.code = str(self._final_module)
        self._get_module_for_linking()  # Callers inline this copy.
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_specific()

    def get_llvm_str(self) -> str:
        return self.code


class Lowering(Compiler):
    def define_pipelines(self) -> Any:
        self.state.library = _Unassembled(self.state.targetctx.codegen(), "poolcli")
        return super().define_pipelines()


class HelperLowering(Lowering):
    """Also promises LLVM that a function writes through no pointer that overlaps another of its arguments."""

    def define_pipelines(self) -> Any:
        self.state.flags.noalias = True
        return super().define_pipelines()

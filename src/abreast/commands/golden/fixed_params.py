"""Reads from a file's source whether a benchmark or a test could have other cases on another machine."""

import ast
from collections import Counter
from pathlib import Path

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_FIXED_CALLS = {"benchmark", "parametrize", "param", "range", "list", "tuple"}
_OPTIONS_WITHOUT_CASES = {"marks", "knobs", "threshold", "timeout", "rtol", "atol", "group", "weight"}


class SourceFile:
    def __init__(self, path: Path) -> None:
        self._tree = ast.parse(path.read_bytes())
        nodes = list(ast.walk(self._tree))
        self._functions = Counter(node.name for node in nodes if isinstance(node, _Function))
        self._assignments = Counter(
            node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        )
        # A name that is indexed or has a method called, as in `DEVICES.append("cuda")`, may be changed.
        parents = [node.value for node in nodes if isinstance(node, ast.Attribute | ast.Subscript)]
        changeable = {parent.id for parent in parents if isinstance(parent, ast.Name)}
        self._constants = {
            target.id: statement.value
            for statement in self._tree.body
            if isinstance(statement, ast.Assign)
            for target in statement.targets
            if isinstance(target, ast.Name) and self._assignments[target.id] == 1 and target.id not in changeable
        }

    def may_vary(self, name: str) -> bool:
        """Return whether a function, such as `Class::test`, is defined under a condition or has computed params."""
        *classes, function_name = name.split("::")
        body = self._tree.body
        decorators = []
        for part in (*classes, function_name):
            definition = next((node for node in body if getattr(node, "name", None) == part), None)
            if not isinstance(definition, _Function | ast.ClassDef):
                return function_name in self._functions and (not classes or part != function_name)
            body = definition.body
            decorators += definition.decorator_list
        return not all(self._is_fixed_decorator(decorator) for decorator in decorators)

    def _is_fixed_decorator(self, decorator: ast.expr) -> bool:
        name = ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator)
        is_other_mark = "mark." in name and not name.endswith("parametrize")
        is_bare_benchmark = name.endswith("benchmark") and not isinstance(decorator, ast.Call)
        return is_other_mark or is_bare_benchmark or self._is_fixed(decorator)

    def _is_fixed(self, node: ast.expr | None, is_item: bool = False) -> bool:
        """Return whether an expression has one value everywhere. A list's item may be a name, like `torch.half`."""
        match node:
            case ast.Constant():
                return True
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return all(self._is_fixed(item, is_item=True) for item in items)
            case ast.Dict(keys, values):
                return all(map(self._is_fixed, [*keys, *values]))
            case ast.UnaryOp(operand=operand):
                return self._is_fixed(operand)
            case ast.BinOp(left=left, right=right):
                return self._is_fixed(left) and self._is_fixed(right)
            case ast.Call(function, arguments, keywords) if ast.unparse(function).rpartition(".")[2] in _FIXED_CALLS:
                options = [keyword.value for keyword in keywords if keyword.arg not in _OPTIONS_WITHOUT_CASES]
                is_param = ast.unparse(function).endswith("param")
                return all(self._is_fixed(value, is_param) for value in [*arguments, *options])
            case ast.Lambda(parameters, body):
                names = {part.id for part in ast.walk(body) if isinstance(part, ast.Name)}
                return names <= {parameter.arg for parameter in parameters.args}
            case ast.Name(name) if name in self._constants:
                return self._is_fixed(self._constants[name], is_item)
            case ast.Name(name):
                return is_item and name in self._functions
            case ast.Attribute(attr=name):
                return is_item and not name.isupper()
        return False

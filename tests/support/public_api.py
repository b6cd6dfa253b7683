"""The package's public names and their parameters, read from its source.

Nothing is imported, since several modules need an engine or a framework.
`python public_api.py FOLDER` lists them for the package in that folder, one on each line.
"""

import ast
import sys
from pathlib import Path

# What is documented or registered, beyond that which a module lists in `__all__`.
_UNLISTED = {
    "unstick": ["Bridge", "MasterRange", "attach", "attach_masters"],
    "unstick.engines.sglang": ["load", "register"],
    "unstick.engines.vllm": ["register"],
    "unstick.engines.vllm.extension": ["WorkerExtension"],
    "unstick.integrations.trl": ["UnstickCallback", "attach"],
    "unstick.integrations.verl": ["UnstickCheckpointEngine", "UnstickEngine"],
}
# Only `attach` and its like make these.
_NOT_CONSTRUCTED = ("Bridge", "MasterBridge", "ModelBridge")


def modules_in(folder):
    """Each module's name and syntax tree."""
    modules = {}
    for path in Path(folder).rglob("*.py"):
        name = ".".join(path.relative_to(folder).with_suffix("").parts)
        if not name.endswith("_pb2"):
            modules[name.removesuffix(".__init__")] = ast.parse(path.read_bytes())
    return modules


def _name_of(node):
    match node:
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
            return name
    return getattr(node, "name", None)


def _find(modules, module, name):
    """The module and statement that define it, through any imports within the package."""
    for node in modules[module].body:
        if _name_of(node) == name:
            return module, node
    for node in ast.walk(modules[module]):
        if isinstance(node, ast.ImportFrom) and node.module in modules:
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return _find(modules, node.module, alias.name)
    return module, None


def _members(modules, module, node):
    members = {}
    for base in reversed(node.bases):
        where, found = _find(modules, module, getattr(getattr(base, "value", base), "id", ""))
        if isinstance(found, ast.ClassDef):
            members |= _members(modules, where, found)
    for inner in ast.walk(node):
        stored = isinstance(inner, ast.Attribute) and isinstance(inner.ctx, ast.Store)
        if stored and getattr(inner.value, "id", "") == "self":
            members.setdefault(inner.attr, inner)
    members |= {name: one for one in node.body if (name := _name_of(one))}
    if any("dataclass" in ast.unparse(one) for one in node.decorator_list):
        fields = [
            "*" if one.target.id == "_" else one.target.id + ("=..." if one.value else "")
            for one in node.body
            if isinstance(one, ast.AnnAssign)
        ]
        members["__init__"] = ast.parse(f"def f(self, {', '.join(fields)}): ...").body[0]
    return members


def _signature(node):
    is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    if not is_function or "property" in map(ast.unparse, node.decorator_list):
        return ""
    for parameter in ast.walk(node.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    return f"({ast.unparse(node.args)})"


def public_api(folder):
    """From dotted names to parameters in brackets, or to "" for what is not called."""
    modules, api = modules_in(folder), {}
    for module in modules:
        _, listed = _find(modules, module, "__all__")
        names = ast.literal_eval(listed.value) if listed else []
        for name in [*names, *_UNLISTED.get(module, ())]:
            where, node = _find(modules, module, name)
            if node is None:
                continue
            api[f"{module}.{name}"] = _signature(node)
            if isinstance(node, ast.ClassDef):
                for member, one in _members(modules, where, node).items():
                    hidden = member.startswith("_") and not member.endswith("__")
                    if not hidden and not (member == "__init__" and name in _NOT_CONSTRUCTED):
                        api[f"{module}.{name}.{member}"] = _signature(one)
    return api


if __name__ == "__main__":
    for name, parameters in sorted(public_api(sys.argv[1]).items()):
        print(name + parameters)

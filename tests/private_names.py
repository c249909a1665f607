"""Finding the uses of other packages' private names."""

import ast


def foreign_private_names(files):
    """The private names that ``files`` use or import, and that none of them defines."""
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    defined, used = set(), set()
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
            (defined if own else used).add(node.attr)
        elif isinstance(node, ast.alias | ast.keyword):
            used.add(getattr(node, "name", None) or node.arg or "")
    return {name for name in used - defined if name[:1] == "_" and name[:2] != "__"}

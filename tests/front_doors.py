"""A contract for import-linter: only its own package imports an underscored module."""

from importlinter import Contract, ContractCheck, output

# Underscored only to keep users out. Every package may use them.
SHARED = {"fnopt._common", "fnopt._storage"}


class FrontDoors(Contract):
    def check(self, graph, verbose):
        def package_of(module):
            return module if graph.find_children(module) else module.rpartition(".")[0]

        def is_hidden(module, importer):
            parent, _, name = module.rpartition(".")
            if name.startswith("_") and module not in SHARED:
                is_inside = f"{importer}.".startswith(f"{module}.")
                return not is_inside and package_of(importer) != parent
            return bool(parent) and is_hidden(parent, importer)

        faults = [
            f"{importer} imports {module}"
            for importer in sorted(graph.modules)
            for module in sorted(graph.find_modules_directly_imported_by(importer))
            if is_hidden(module, importer)
        ]
        return ContractCheck(kept=not faults, metadata={"faults": faults})

    def render_broken_contract(self, check):
        for fault in check.metadata["faults"]:
            output.print_error(fault)

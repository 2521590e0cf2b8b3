"""What users of TVM write to compile and run a module. Nothing here imports relayq."""

import importlib.util

import tvm

HAS_RELAY = importlib.util.find_spec("tvm.relay") is not None
if HAS_RELAY:
    from tvm import meta_schedule, relay
    from tvm.contrib import graph_executor
    from tvm.tir import Schedule
else:
    from tvm import relax
    from tvm.s_tir import Schedule, meta_schedule

__all__ = ["EXECUTORS", "Schedule", "Script", "meta_schedule", "run", "tvm"]

EXECUTORS = ["graph", "vm"] if HAS_RELAY else ["vm"]


def _arrays(result):
    return [result.numpy()] if hasattr(result, "numpy") else [array for part in result for array in _arrays(part)]


class Script:
    def __init__(self, mod, target="llvm", executor=EXECUTORS[0], level=3, disabled=(), config=None, **options):
        self.executor, target = executor, tvm.target.Target(target)
        with tvm.transform.PassContext(level, disabled_pass=list(disabled), config=config):
            if not HAS_RELAY:
                # Only `relax.build` takes `exec_mode`.
                self.built = (relax.build if "exec_mode" in options else tvm.compile)(mod, target, **options)
            elif executor == "vm":
                self.built = relay.vm.compile(mod, target)
            else:
                self.built = relay.build(mod, target, **options)

    @property
    def calls(self):
        """The text of what the executor runs."""
        if not HAS_RELAY:
            return self.built.as_text()
        return "\n".join(self.built.primitive_ops) if self.executor == "vm" else self.built.get_graph_json()

    def export(self, path, **options):
        (self.built.mod if HAS_RELAY and self.executor == "vm" else self.built).export_library(str(path), **options)

    def run(self, feed, library=None, device=None):
        """From memory, or from what `export` wrote and TVM loaded."""
        return run(library or self.built, feed, self.executor, device)


def run(library, feed, executor=EXECUTORS[0], device=None):
    device = device or tvm.cpu()
    tensors = {name: (tvm.nd.array if HAS_RELAY else tvm.runtime.tensor)(x, device) for name, x in feed.items()}
    if not HAS_RELAY:
        machine = relax.VirtualMachine(library, device)
        machine.set_input("main", *tensors.values())
        machine.invoke_stateful("main")
        return _arrays(machine.get_outputs("main"))
    if executor == "vm":
        machine = tvm.runtime.vm.VirtualMachine(library, device)
        machine.invoke_stateful("main", *tensors.values())
        return _arrays(machine.get_outputs())
    module = graph_executor.GraphModule(library["default"](device))
    module.run(**tensors)
    return [module.get_output(index).numpy() for index in range(module.get_num_outputs())]

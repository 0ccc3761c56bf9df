"""LLVM, as every target uses it."""

import os
import threading

from llvmlite import binding

# One compilation at a time, and none half done in the child of a fork.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


def machine(
    triple: str, cpu: str, features: str = "", *, jit: bool = False
) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    model = "jitdefault" if jit else "default"
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, codemodel=model, jit=jit)


def optimised(source: str, target: binding.TargetMachine) -> binding.ModuleRef:
    """The loops are already vectors, so only the passes that tidy up are worth their time."""
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    passes = binding.ModulePassManager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.PassBuilder(target, binding.PipelineTuningOptions()))
    return module

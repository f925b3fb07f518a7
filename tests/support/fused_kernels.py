"""A back end for `torch.compile` that stops where Inductor has chosen its kernels, and then only acts them out.

Inductor decomposes, partitions, lowers and schedules each graph with the fusion rules of Triton, as for a GPU. No code
is generated. A call allocates and frees the schedule's buffers as fake tensors, and counts the work of its kernels.
"""

import functools
from contextlib import contextmanager
from unittest.mock import patch

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.compile_fx import (
    _recursive_post_grad_passes,
    compile_fx,
    fake_tensor_prop,
    record_original_output_strides,
    shape_env_from_inputs,
)
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from counterturn.learner.model.blocks.fusion import INDUCTOR

from support.roofline import PRODUCTS, Work, product_work

AS_FOR_A_GPU = INDUCTOR | {"cpu_backend": "triton"}


def _expression(value):
    return value.node.expr if isinstance(value, torch.SymInt) else sympy.sympify(value)


class ScheduledGraph:
    """One forward, backward or inference graph, as the kernels that Inductor makes of it."""

    def __init__(self, meter, module, examples, is_backward=False, is_inference=False, **_):
        self._meter = meter
        self._boxed_call = True  # It takes its arguments as one list.
        with _disable_current_modes(), DebugContext(), config.patch(AS_FOR_A_GPU):
            self._schedule(module, examples, is_backward, is_inference)
        nodes = module.graph.nodes
        self._inputs = {node.name: node.meta["val"] for node in nodes if node.op == "placeholder"}
        self._outputs = [
            node.meta["val"] if isinstance(node, Node) else node for node in module.graph.output_node().args[0]
        ]
        self._products = [[each.meta["val"] for each in node.args[-2:]] for node in nodes if node.target in PRODUCTS]
        self._plan = functools.cache(self._plan_for)

    def _schedule(self, module, examples, is_backward, is_inference):
        """Takes the steps of Inductor's `codegen_and_compile` that come before any code is written."""
        view_to_reshape(module)
        with torch.no_grad():
            mode = fake_tensor_prop(module, examples)
        record_original_output_strides(module)
        with V.set_fake_mode(mode):
            _recursive_post_grad_passes(module, is_inference=is_inference)
            kinds = {"is_backward": is_backward, "is_inference": is_inference}
            self._graph = GraphLowering(module, examples, shape_env_from_inputs(examples), **kinds)
            self._graph.freeze_runtime_asserts()
            with V.set_graph_handler(self._graph), V.set_extern_kernel_nodes([]):
                self._graph.run(*examples)
                self._graph.init_wrapper_code()
                self._graph._update_scheduler()

    def __call__(self, arguments):
        given = dict(zip(self._inputs, arguments, strict=True))
        arguments.clear()  # As Inductor's code does, so that a saved tensor is freed after its last kernel.
        sizes = tuple((name, value) for name, value in given.items() if isinstance(value, int))
        work, steps, outputs = self._plan(sizes)
        self._meter.work += work
        storages = {each.untyped_storage(): given[name] for name, each in self._inputs.items() if torch.is_tensor(each)}
        wanted = {value.untyped_storage() for value in self._outputs if torch.is_tensor(value)}
        storages = {storage: tensor for storage, tensor in storages.items() if storage in wanted}
        for made, freed in steps:
            given |= {name: torch.empty(-(-nbytes // 2), dtype=torch.bfloat16) for name, nbytes in made}
            for name in freed:
                given.pop(name, None)
        given.clear()
        return [self._output(*pair, storages) for pair in zip(self._outputs, outputs, strict=True)]

    @staticmethod
    def _output(value, shape, storages):
        if not torch.is_tensor(value):
            return shape
        length, size, stride, offset = shape
        if value.untyped_storage() not in storages:
            make = torch.empty if value.is_floating_point() else torch.zeros
            storages[value.untyped_storage()] = make(length, dtype=value.dtype)
        return storages[value.untyped_storage()].as_strided(size, stride, offset).detach()

    def _plan_for(self, sizes):
        """Returns a call's work, the buffers that each kernel makes and frees, and the outputs' shapes."""
        sizevars, symbols = self._graph.sizevars, {}
        for name, size in sizes:
            if len((rest := _expression(self._inputs[name]) - size).free_symbols) == 1:
                symbols |= sympy.solve(rest, dict=True)[0]

        def number(value, **_):
            plain = sizevars.remove_precomputed_replacements(_expression(value))
            plain = plain.xreplace(symbols).xreplace(sizevars.shape_env.replacements).xreplace(symbols)
            return int(plain)

        def shape(value):
            if not torch.is_tensor(value):
                return value if value is None else number(value)
            length = number(value.untyped_storage().nbytes()) // value.itemsize
            return length, [*map(number, value.shape)], [*map(number, value.stride())], number(value.storage_offset())

        work, steps = Work(), []
        for factors in self._products:
            work += product_work(*([*map(number, factor.shape)] for factor in factors), factors[0].itemsize)
        with V.set_graph_handler(self._graph), patch.object(sizevars, "optimization_hint", number):
            for kernel in self._graph.scheduler.nodes:
                moved = kernel.get_read_write_buffer_accesses(include_reads=True, include_writes=True)
                is_product = kernel.is_extern() and kernel.node.op_overload in PRODUCTS
                total = sum(moved.values())
                work += Work() if is_product else Work(moved=total, kernels=total > 0)
                made = [
                    (buffer.get_name(), number(sympy.prod(buffer.node.get_size())) * buffer.node.get_dtype().itemsize)
                    for buffer in kernel.get_outputs()
                    if type(buffer.node.get_output_spec()) in (ir.FixedLayout, ir.FlexibleLayout)
                    and (buffer.get_name() in moved or not total)
                ]
                steps.append((made, kernel.last_usage - set(self._graph.get_output_names())))
        return work, steps, [shape(value) for value in self._outputs]


@contextmanager
def scheduled_kernels(meter):
    """Makes compiled functions act out their kernels within the block, and add their work to `meter.work`."""

    def backend(module, examples, **_):
        with config.patch(AS_FOR_A_GPU):
            return compile_fx(module, examples, inner_compile=functools.partial(ScheduledGraph, meter))

    with (
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False),
        torch.compiler.set_stance(force_backend=backend),
    ):
        try:
            yield
        finally:
            torch.compiler.reset()

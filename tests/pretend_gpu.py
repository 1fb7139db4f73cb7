"""A pretend GPU: tensors that report `cuda:0`, and keep their numbers on the CPU.

Torch picks its autocast rules by the reported device, so those are the real ones. What only a
driver or cuDNN would do is written out here. docs/reference/training.md says what is left out.

It alters torch for good, so it lives in a process of its own. By hand:

    python tests/pretend_gpu.py mlc_lab.scripts.train --max-steps 2
"""

import sys
import traceback
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten
CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")
HALVES = (torch.float16, torch.bfloat16)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
ACROSS_DEVICES = (aten.copy_, aten._has_compatible_shallow_copy_type)


@dataclass
class Usage:
    """What a piece of work asked of the GPU."""

    kernels: int = 0
    dtypes: set = field(default_factory=set)
    waits: list = field(default_factory=list)
    """The places at which the CPU would have stood still until the GPU had caught up."""
    cudnn_attention: int = 0
    """Attention calls for which an H100 would have taken cuDNN."""


usage = Usage()
differentiating = False


def wait():
    stack = (frame.f_code for frame, _ in traceback.walk_stack(None))
    passed_over = (__file__, warnings.__file__)
    callers = (
        c for c in stack if c.co_filename not in passed_over and "/torch/" not in c.co_filename
    )
    usage.waits.append(next(f"{Path(code.co_filename).name}:{code.co_name}" for code in callers))


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, numbers):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            numbers.shape,
            strides=numbers.stride(),
            storage_offset=numbers.storage_offset(),
            dtype=numbers.dtype,
            device=CUDA,
            dispatch_device=True,
        )
        tensor.numbers = numbers
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return launch(operator, args, kwargs or {})

    # These go to a tensor's memory without passing the dispatcher.
    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("numpy cannot read a tensor on cuda:0")
        return self.detach().cpu().numpy()

    def __repr__(self):
        return f"{self.numbers!r} on cuda:0"

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        is_weight = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(twin, self.requires_grad) if is_weight else twin


def is_cuda(value):
    return isinstance(value, CudaTensor)


def mapped(kind, change, value):
    """Torch's `tree_map_only`, which would take most of the time."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)([mapped(kind, change, item) for item in value])
    if type(value) is dict:
        return {key: mapped(kind, change, item) for key, item in value.items()}
    return value


def tensors_in(*values):
    found = []
    mapped(torch.Tensor, found.append, values)
    return found


def launch(operator, args, kwargs):
    """Run one of torch's operators on the numbers, under the rules of a GPU."""
    if operator is torch.ops.prim.device.default:
        # The autograd engine would ask the driver for a stream.
        return CPU if differentiating else CUDA
    given = tensors_in(args, kwargs)
    reads_gpu = any(map(is_cuda, given))
    destination = kwargs.get("device")
    writes_gpu = destination.type == "cuda" if destination else reads_gpu
    if differentiating:
        writes_gpu = True
    elif reads_gpu or writes_gpu:
        check_devices(operator, args, kwargs, given)
        if must_wait(operator, args, kwargs, is_transfer=reads_gpu != writes_gpu):
            wait()
    else:
        return operator(*args, **kwargs)

    usage.kernels += 1
    args, kwargs = mapped(CudaTensor, lambda tensor: tensor.numbers, (args, kwargs))
    if operator.overloadpacket in PRODUCTS and {t.dtype for t in given} == {torch.bfloat16}:
        # A GPU sums these in float32 too, and many CPUs are very slow in bfloat16.
        result = operator(*(matrix.float() for matrix in args), **kwargs).bfloat16()
    else:
        result = operator(*args, **kwargs | ({"device": CPU} if destination else {}))
    written = {id(getattr(t, "numbers", t)): t for t in given if operator._schema.is_mutable}

    def place(numbers):
        usage.dtypes.add(numbers.dtype)
        if id(numbers) in written:
            return written[id(numbers)]
        return CudaTensor(numbers) if writes_gpu else numbers

    return mapped(torch.Tensor, place, result)


def check_devices(operator, args, kwargs, given):
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operator} got a generator of the CPU for cuda:0")
    if operator.overloadpacket in ACROSS_DEVICES or not any(map(is_cuda, given)):
        return
    if operator.overloadpacket in INDEXING and is_cuda(args[0]):
        given = [tensor for tensor in given if not any(tensor is index for index in args[1])]
    if any(tensor.ndim and not is_cuda(tensor) for tensor in given):
        raise RuntimeError(f"{operator} got tensors on two devices, cuda:0 and cpu")


def must_wait(operator, args, kwargs, is_transfer):
    kind = operator.overloadpacket
    if kind is aten._to_copy:
        return is_transfer and not kwargs.get("non_blocking")
    if kind is aten.copy_:
        return is_cuda(args[0]) != is_cuda(args[1]) and args[1].ndim > 0 and not any(args[2:])
    if kind in INDEXING:
        return any(i is not None and (i.dtype == torch.bool or not is_cuda(i)) for i in args[1])
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
        operator.tags
    )


class Operators(TorchDispatchMode):
    """Also sees those that make a tensor on the GPU from none."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return launch(operator, args, kwargs or {})


class Relabel(torch.autograd.Function):
    """From one device to the other, with no copy and no wait."""

    @staticmethod
    def forward(context, tensor):
        return tensor.numbers.detach() if is_cuda(tensor) else CudaTensor(tensor.detach())

    @staticmethod
    def backward(context, gradient):
        return gradient


def by_cpu_kernel(function, args, kwargs, dtype):
    """For what torch hands to a library of NVIDIA's. `dtype` is what autocast makes of it."""
    # Whole numbers are the lengths of packed sequences, which belong on the CPU.
    given = [tensor for tensor in tensors_in(args, kwargs) if tensor.dtype != torch.int64]
    if not all(map(is_cuda, given)):
        raise RuntimeError(f"{function.__name__} got tensors on two devices, cuda:0 and cpu")
    dtypes = {dtype or tensor.dtype for tensor in given if tensor.is_floating_point()}
    if len(dtypes) > 1:
        raise RuntimeError(f"{function.__name__} got tensors of several types: {dtypes}")
    (dtype,) = dtypes

    def take(tensor):
        numbers = Relabel.apply(tensor)
        return numbers.to(dtype).float() if numbers.is_floating_point() else numbers

    usage.kernels += 1
    usage.dtypes.add(dtype)
    with _disable_current_modes():
        args, kwargs = mapped(CudaTensor, take, (args, kwargs))
        result = function(*args, **kwargs)
        return mapped(torch.Tensor, lambda t: Relabel.apply(t.to(dtype)), result)


def autocast_dtype():
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


def attention(function, args, kwargs):
    dtype, mask = autocast_dtype(), args[3] if len(args) > 3 else kwargs.get("attn_mask")
    if mask is not None and mask.shape[-1] != args[1].shape[-2]:
        raise RuntimeError("(*bias): last dimension must be contiguous")
    if (dtype or args[0].dtype) in HALVES and torch.backends.cuda.cudnn_sdp_enabled():
        usage.cudnn_attention += 1
    return by_cpu_kernel(function, args, kwargs, dtype)


def recurrence(function, args, kwargs):
    if not torch.backends.cudnn.enabled:
        return by_cpu_kernel(function, args, kwargs, autocast_dtype())
    # Torch's AutocastRNN.cpp casts to float16, whichever type autocast was given.
    results = by_cpu_kernel(function, args, kwargs, autocast_dtype() and torch.float16)
    is_packed = torch.is_tensor(args[1]) and not args[1].is_floating_point()
    is_training = args[6 + is_packed]

    def check_backward(_gradient):
        if not is_training:
            raise RuntimeError("cuDNN differentiates a recurrent layer only in training mode")
        if torch.is_grad_enabled():
            raise RuntimeError("cuDNN has no second derivative of a recurrent layer")

    if results[0].requires_grad:
        results[0].register_hook(check_backward)
    return results


def cell(function, args, kwargs):
    """On CUDA this is a fused kernel, which the CPU lacks. It is not cuDNN's."""
    return by_cpu_kernel(function, args, kwargs, autocast_dtype())


def normalisation(function, args, kwargs):
    """On CUDA this too is a fused kernel."""
    return by_cpu_kernel(function, args, kwargs, None)


def from_python_values(function, args, kwargs):
    return function(*args, **kwargs | {"device": CPU}).to(CUDA)


def subscript(function, args, kwargs):
    tensor, index, *value = args
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(
        torch.tensor(part, dtype=None if part else torch.long)
        if isinstance(part, list | tuple | range)
        else part
        for part in parts
    )
    if value and not isinstance(value[0], torch.Tensor):
        value = [torch.full((), value[0], dtype=tensor.dtype, device=CUDA)]
    return function(tensor, parts, *value)


class Functions(TorchFunctionMode):
    """Takes over the calls that would reach the driver before they reach an operator."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and "cuda" in str(kwargs.get("device")):
            return from_python_values(function, args, kwargs)
        if function in STAND_INS and is_cuda(args[0]):
            return STAND_INS[function](function, args, kwargs)
        return function(*args, **kwargs)


STAND_INS = {
    torch.nn.functional.scaled_dot_product_attention: attention,
    torch.lstm_cell: cell,
    torch.nn.functional.rms_norm: normalisation,
    **dict.fromkeys([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu], recurrence),
    **dict.fromkeys([torch.Tensor.__getitem__, torch.Tensor.__setitem__], subscript),
}


def install():
    """Make torch find one GPU, with bfloat16, and never ask a driver."""
    run_engine = torch.autograd._engine_run_backward

    def differentiate(outputs, *args, **kwargs):
        global differentiating
        before, differentiating = differentiating, any(map(is_cuda, outputs))
        try:
            return run_engine(outputs, *args, **kwargs)
        finally:
            differentiating = before

    def answering(value):
        return lambda *_, **__: value

    torch.autograd._engine_run_backward = differentiate
    torch.autograd.set_multithreading_enabled(False)
    torch._C._ensureCUDADeviceGuardSet()
    # The engine takes its streams from the first accelerator that it finds, and this has none.
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("streamless")
    torch.accelerator.is_available = answering(False)
    torch.accelerator.current_accelerator = answering(None)
    warnings.filterwarnings("ignore", "'pin_memory' argument is set")
    torch.cuda.is_available = torch.cuda.is_bf16_supported = answering(True)
    torch.cuda.is_current_stream_capturing = answering(False)
    torch.cuda.device_count, torch.cuda.current_device = answering(1), answering(0)
    torch.cuda.get_device_name = answering("Pretend GPU")
    torch.cuda.set_device = answering(None)
    torch.cuda._lazy_init = torch.nn.RNNBase.flatten_parameters = answering(None)
    # A weight cannot change its class in place.
    torch.__future__.set_overwrite_module_params_on_conversion(True)


@contextmanager
def running():
    """After `install`. Gives the block's usage."""
    global usage
    usage = Usage()
    with Functions(), Operators():
        yield usage


class RealOperators(TorchDispatchMode):
    """Records what a real GPU is asked for, and changes nothing."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if dtypes := {tensor.dtype for tensor in tensors_in(result) if tensor.is_cuda}:
            usage.kernels += 1
            usage.dtypes |= dtypes
            usage.cudnn_attention += operator is aten._scaled_dot_product_cudnn_attention.default
        return result


@contextmanager
def watching_a_real_gpu():
    """Gives the block's usage of a real GPU. Torch itself reports each wait, as a warning."""
    global usage
    usage = Usage()
    with warnings.catch_warnings(), RealOperators():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*called a synchronizing CUDA operation")
        warnings.showwarning = lambda *_: wait()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield usage
        finally:
            torch.cuda.set_sync_debug_mode("default")


if __name__ == "__main__":
    install()
    with running() as used:
        import_module(sys.argv[1]).main(sys.argv[2:])
    print(f"{used.kernels} kernels and {len(used.waits)} waits on the pretend GPU.")

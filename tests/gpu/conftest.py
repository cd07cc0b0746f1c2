import gc
import warnings

import pytest

import startile
from gpus import ON_HARDWARE, cupy_for, shared_gpu
from startile.kernels.cuda.driver.context import Context
from startile.kernels.cuda.launches import Launch


@pytest.fixture(autouse=True)
def compiled_kernels_are_set_aside():
    """Numba keeps millions of objects, which every later collection would go through."""
    before = gc.get_stats()[2]["collections"]
    yield
    if gc.get_stats()[2]["collections"] > before:
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def no_kernel_is_disabled_unseen():
    with warnings.catch_warnings():
        warnings.simplefilter("error", startile.StartileWarning)
        yield


@pytest.fixture
def rt():
    """A runtime with nothing but the GPU."""
    with startile.Runtime(cpu=0, devices=[shared_gpu()]) as runtime:
        yield runtime


@pytest.fixture
def launched(monkeypatch):
    """The launches that the test has had frames made for, self-checks among them."""
    found, frame = [], Context.frame

    def spy(context, commands, *rest):
        found.extend(x for x in commands if isinstance(x, Launch))
        return frame(context, commands, *rest)

    monkeypatch.setattr(Context, "frame", spy)
    return found


@pytest.fixture
def torch_on_gpu(monkeypatch):
    """PyTorch, and a function that moves a tensor to the GPU. With none, a tensor that lies in
    the emulated one's memory says that it is a CUDA tensor."""
    torch = pytest.importorskip("torch")
    if ON_HARDWARE:
        return torch, torch.Tensor.cuda

    chip, cupy, clone = shared_gpu()._gpu.context, cupy_for(shared_gpu()), torch.Tensor.clone

    def moved(tensor):
        raw = tensor.detach().contiguous().flatten().view(torch.uint8).numpy()
        return torch.from_numpy(cupy.asarray(raw).inside).view(tensor.dtype).view(tensor.shape)

    def finished(method):
        """PyTorch works on the memory at once, so the stream must catch up first."""
        return lambda x, *a, **k: cupy.cuda.get_current_stream().synchronize() or method(x, *a, **k)

    def beside(source, result):
        return moved(result) if source.is_cuda and result.numel() else result

    def staying_there(method):
        return lambda x, *a, **k: beside(x, method(x, *a, **k))

    for name in ("new_empty", "new_zeros"):
        monkeypatch.setattr(torch.Tensor, name, staying_there(getattr(torch.Tensor, name)))
    monkeypatch.setattr(torch.Tensor, "clone", finished(staying_there(clone)))
    monkeypatch.setattr(torch.Tensor, "cpu", finished(clone))
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda x: chip.holds(x.data_ptr())))
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda x: not x.is_cuda))
    stream = lambda index: cupy.cuda.get_current_stream().ptr  # noqa: E731
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", stream, raising=False)
    return torch, moved

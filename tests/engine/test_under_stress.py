"""Threads, forks, odd memory and long runs. What could crash or hang runs in its own process."""

import gc
import itertools
import os
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import samebits as sb
from samebits.arrays import buffers
from samebits.compiler.problem import Spec
from tests.support import calls
from tests.support.bits import assert_same_bits

GRID = sb.Affine(0.1, 3)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process interfaces")


def fake(x, **options):
    return sb.fake_quantize(x, GRID, "pytorch", **options)


def test_many_threads_from_the_first_compilation(run_python):
    run_python("""
        import sys
        from concurrent.futures import ThreadPoolExecutor
        from tests.support import calls
        from tests.support.bits import assert_same_results
        from tests.support.interpreter import interpreted

        work = calls.every_operator("pytorch", (300, 301), axis=0)
        expected = [interpreted(*call) for call in work]
        sys.setswitchinterval(1e-5)

        def check(turn):
            function, *arguments = work[turn // 3 % len(work)]
            assert_same_results(function(*arguments), expected[turn // 3 % len(work)])

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(check, range(3000)))
    """)


def test_the_gil_is_released_during_a_large_kernel():
    x, turns, running = np.zeros(1 << 24, np.float32), [], True
    fake(x, out=x)

    def watch():
        while running:
            turns.append(threading.Event().wait(1e-4))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        (watcher := threading.Thread(target=watch)).start()
        before = len(turns)
        for _ in range(20):
            fake(x, out=x)
        during, running = len(turns) - before, False
    finally:
        sys.setswitchinterval(interval)
    watcher.join()
    assert during > 0


@on_linux
def test_after_fork_and_in_data_loader_workers(run_python):
    run_python("""
        import multiprocessing, os, numpy as np, torch, samebits as sb

        def total(x):
            return int(np.asarray(sb.quantize(x, sb.Affine(0.5), "pytorch").codes).sum())

        arrays = [np.ones(1 << 20, np.float32), torch.ones(1 << 20)]
        assert list(map(total, arrays)) == [1 << 21] * 2

        def child():
            assert list(map(total, arrays)) == [1 << 21] * 2
            assert len(os.listdir("/proc/self/task")) == 3
            assert sb.calibrate(arrays[0], sb.Dynamic(), "mxnet").max == 1

        sb.set_num_threads(3), torch.set_num_threads(3)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start(), process.join(100)
        assert process.exitcode == 0
        options = {"num_workers": 2, "collate_fn": total, "timeout": 100}
        loader = torch.utils.data.DataLoader(arrays * 2, None, **options)
        assert list(loader) == [1 << 21] * 4
    """)


@on_linux
def test_a_forked_child_may_be_the_first_to_import(run_python):
    run_python("""
        import multiprocessing, torch
        torch.set_num_threads(2)
        x = torch.ones(1 << 22).exp()

        def child():
            import samebits as sb
            assert sb.quantize(x, sb.Affine(0.5), "pytorch").codes[-1] == 5

        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start(), process.join(60)
        assert process.exitcode == 0
    """)


def test_workers_do_not_take_the_programs_small_stacks(run_python):
    run_python("""
        import threading, samebits as sb
        from tests.support import calls
        threading.stack_size(32768), sb.set_num_threads(4)
        for function, *arguments in calls.every_operator("tensorflow", (999, 2000), axis=1) * 5:
            function(*arguments)
        assert threading.stack_size() == 32768
    """)


def test_results_do_not_share_a_buffer_after_an_import_under_a_tracer(run_python):
    run_python("""
        import sys, numpy as np

        def trace(frame, event, argument):
            frame.f_locals
            return trace

        sys.settrace(trace)
        import samebits as sb
        x = np.ones(1 << 16, np.float32)
        for tracer in (None, trace):
            sys.settrace(tracer)
            a, b, c = (sb.fake_quantize(x, sb.Affine(0.5), "pytorch")[1:] for _ in range(3))
            assert not any(np.shares_memory(*pair) for pair in ((a, b), (a, c), (b, c)))
    """)


@pytest.mark.parametrize("first", [True, False])
def test_frameworks_imported_in_either_order(first, run_python):
    ours = "import samebits as sb; sb.quantize([1.0], sb.Affine(0.5), 'pytorch')"
    theirs = "import tensorflow as tf, torch, jax, onnxruntime"
    run_python(f"""
        {ours if first else theirs}
        {theirs if first else ours}
        for library in (tf, torch, jax.numpy):
            y = sb.fake_quantize(library.ones(1 << 17) * 0.7, sb.Affine(0.5), "litert")
            assert float(y[-1]) == 0.5
    """)


def test_no_framework_is_imported(run_python):
    run_python("""
        import sys, samebits as sb
        from samebits.compat import executorch, mxnet, pytorch, tensorflow
        tensorflow.fake_quant_with_min_max_args([0.5])
        assert not {"torch", "jax", "tensorflow", "ml_dtypes", "rich", "cuda"} & set(sys.modules)
    """)


def test_when_another_library_flushes_denormals(run_python):
    run_python("""
        import numpy as np, torch, samebits as sb
        q = sb.Quantized(np.ones(1 << 20, np.int8), sb.Affine(2.0**-140))
        assert torch.set_flush_denormal(True)
        for codes in (q.codes, q.codes[:5], torch.from_numpy(q.codes)):
            y = np.asarray(sb.dequantize((codes, q.params), "pytorch"))
            assert (y.view(np.uint32) == 512).all()
        assert torch.tensor([2.0**-126]).mul(0.5).item() == 0
    """)


def test_at_interpreter_exit(run_python):
    output = run_python("""
        import atexit, threading, numpy as np
        atexit.register(lambda: print(sb.calibrate(x, sb.Dynamic(), "mxnet").max))
        import samebits as sb
        x = np.ones(1 << 20, np.float32)

        def forever():
            while True:
                sb.quantize(x, sb.Affine(0.5), "pytorch")

        sb.quantize(x, sb.Affine(0.5), "pytorch")
        threading.Thread(target=forever, daemon=True).start()
    """)
    assert output == "1.0\n"


@on_linux
def test_threads_respect_affinity_and_the_environment(run_python):
    program = """
        import os; {}
        import numpy as np, samebits as sb
        before = len(os.listdir("/proc/self/task"))
        sb.quantize(np.ones(1 << 20), sb.Affine(0.5), "pytorch")
        print(sb.get_num_threads(), len(os.listdir("/proc/self/task")) - before)
    """
    pinned = program.format(f"os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])")
    assert run_python(pinned, OMP_NUM_THREADS="") == "1 0\n"
    assert run_python(program.format("pass"), OMP_NUM_THREADS="5,2") == "5 4\n"


def test_without_linux_only_calls(run_python):
    run_python("""
        import os, numpy as np
        del os.sched_getaffinity, os.register_at_fork, os.fork
        import samebits as sb
        assert sb.quantize(np.ones(1 << 20), sb.Affine(0.5), "pytorch").codes.sum() == 1 << 21
    """)


@on_linux
def test_no_kernel_touches_memory_outside_its_arrays(run_python):
    run_python("""
        from tests.support.guard_pages import guarded_calls
        from tests.support.interpreter import assert_equals_interpreter
        for call in guarded_calls([*range(1, 70), 1024, 20_001]):
            assert_equals_interpreter(*call)
    """)


@pytest.mark.parametrize("length", [100, 300_000])
def test_out_may_overlap_its_input(length):
    data = calls.tensor(length + 1)
    for source, target in (
        (slice(1, None), slice(-1)),
        (slice(-1), slice(1, None)),
        (slice(None), slice(None, None, -1)),
    ):
        x = data.copy()
        assert_same_bits(fake(x[source], out=x[target]), fake(data[source]))
    x = data.copy()
    codes = sb.quantize(x, GRID, "pytorch", out=x.view(np.int8)[-x.size :]).codes
    assert_same_bits(codes, sb.quantize(data, GRID, "pytorch").codes)


def test_unaligned_read_only_and_big_endian_arrays():
    x = calls.tensor((70, 1001))
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    assert not unaligned.flags.aligned
    assert not unaligned.flags.writeable
    for odd in (unaligned, x.astype(">f4"), np.broadcast_to(x, (2, 70, 1001))[1]):
        assert_same_bits(fake(odd), fake(x))
    swapped = x.astype(">f4")
    assert_same_bits(fake(swapped, out=swapped).astype("<f4"), fake(x))
    params = sb.Affine(np.full(70, 0.1, ">f8"), np.full(70, 3, ">i4"), axis=0)
    assert_same_bits(sb.quantize(x, params, "pytorch").codes, sb.quantize(x, GRID, "pytorch").codes)


def test_a_buffer_is_reused_only_when_nothing_refers_to_it():
    x = np.ones(1 << 16, np.float32)
    kept = [fake(x)[5:], memoryview(fake(x)), fake(x).reshape(256, 256).T]
    addresses = {fake(x * 2).ctypes.data for _ in range(20)}
    assert len(addresses) == 1
    sb.release_memory()
    assert all((np.asarray(view) == 1).all() for view in kept)


@pytest.mark.parametrize("idle", [0, 1])
def test_no_thread_switch_makes_two_results_share_a_buffer(idle):
    """Before each instruction of one allocation in turn, a second one is made."""
    allocate = buffers.allocator(Spec.dense(np.dtype(np.uint8), (1 << 16,)))

    def interrupted(at):
        results, events = [], itertools.count()

        def trace(frame, event, argument):
            frame.f_trace_opcodes = True
            if next(events) == at:
                results.append(allocate())
            return trace

        sb.release_memory()
        for _ in range(idle):
            allocate()
        sys.settrace(trace)
        results.append(allocate())
        sys.settrace(None)
        return results

    pairs = list(itertools.takewhile(lambda r: len(r) == 2, map(interrupted, itertools.count())))
    assert len(pairs) > 10
    assert not any(np.shares_memory(*pair) for pair in pairs)


def test_no_temporary_the_size_of_the_input():
    x = calls.tensor((2000, 2000), finite=True)
    for view in (x, x.T, x[::2, 5:]):
        for params in (GRID, sb.Dynamic(axis=1)):
            sb.fake_quantize(view, params, "pytorch", out=view)
            tracemalloc.start()
            sb.fake_quantize(view, params, "pytorch", out=view)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < view.nbytes / 20


def test_memory_stays_flat_over_a_million_calls():
    data, rng = np.ones(20_000, np.float32), np.random.default_rng(0)

    def objects_after(count):
        for turn in range(count):
            x = data[: rng.integers(20_000)] if turn % 64 == 0 else x  # noqa: F821
            sb.quantize(x, sb.Affine(1 / (turn + 1), turn % 100), "pytorch")
        gc.collect()
        return sys.getallocatedblocks()

    levels = [objects_after(200_000) for _ in range(5)]
    assert max(levels[2:]) < levels[1] + 100_000


def test_more_than_2_to_the_31_elements():
    x = np.zeros((2**16 + 1, 2**15), np.float16)
    x[-1, -3:] = 1, -2, 3
    q = sb.quantize(x, sb.Dynamic(axis=0, symmetric=True), "litert")
    assert (q.codes[-1, -4:].tolist(), np.count_nonzero(q.codes)) == ([0, 42, -85, 127], 3)
    assert sb.quantize(x.ravel(), sb.Affine(0.5), "litert", out=q.codes.ravel()).codes[
        -3:
    ].tolist() == [2, -4, 6]

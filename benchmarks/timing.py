"""Times contenders side by side."""

import gc
import statistics
import time

ROUNDS = 5
PAUSE, MOST_PAUSES = 0.03, 5  # seconds each
BATCH = 0.004  # seconds


def _batch(function, calls, finish):
    start = time.perf_counter()
    for _ in range(calls):
        function()
    finish()
    return (time.perf_counter() - start) / calls


def _settle():
    """Waits for the last contender's threads to stop spinning. ONNX Runtime's outlast one pause."""
    for _ in range(MOST_PAUSES):
        used = time.process_time()
        time.sleep(PAUSE)
        if time.process_time() - used < PAUSE / 2:
            return


def medians(contenders, finish=lambda: None):
    """Microseconds a call, by name. They take turns, so that a noisy moment hits them all."""
    calls, times = {}, {name: [] for name in contenders}
    for name, function in contenders.items():
        function()
        calls[name] = int(BATCH / _batch(function, 1, finish)) + 1
    gc.disable()
    for turn in range(ROUNDS):
        for name, function in contenders.items():
            slow = times[name] and times[name][0] > 0.05
            if slow and turn >= 3:
                continue
            _settle()
            if not slow:
                calls[name] = int(BATCH / _batch(function, calls[name], finish)) + 1
            times[name].append(_batch(function, calls[name], finish))
    gc.enable()
    return {name: statistics.median(own) * 1e6 for name, own in times.items()}

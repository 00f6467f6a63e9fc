from processes import python

PROGRAM = """
    import gc, random, sys, threading, weakref
    import numpy as np, plait as pt
    from device_table import through
    from plait.core.value import Value

    sys.setswitchinterval(1e-4)

    def stress(seed):
        with pt.Context(cpus=2, threads=2) as ctx:
            both, custom = pt.ParallelDevice(["CPU:0", "CPU:1"]), through()
            a, b, shared = pt.Variable(0), pt.Variable(0, device="CPU:1"), both.replicate(pt.Variable(0))

            @pt.function
            def transfer(amount):
                a.assign_add(amount)
                b.assign_sub(amount)
                pt.check(amount > 0, "why")

            @pt.function
            def reduce(amounts):
                pt.check(amounts > 0, "why")
                shared.assign_add(pt.all_reduce(amounts))

            spin = pt.function(lambda x: pt.while_loop(lambda s: s < 9, lambda s: (s + 1) % 5, x))
            totals, errors = [], []

            def fails(kind, executor, run):
                try:
                    run()
                    executor.wait()
                except kind:
                    return executor.clear_error()
                raise AssertionError(f"no {kind.__name__}")

            def cancelled():
                with pt.Cancellation() as cancellation:
                    (timer := threading.Timer(0.001, cancellation.cancel)).start()
                    try:
                        a.assign_add(spin(pt.asarray(0)))
                        int(a)
                        raise pt.errors.Cancelled
                    finally:
                        timer.join()

            def work(n):
                draw, added, moved, reduced = random.Random(seed * 8 + n), 0, 0, 0
                with ctx.active(), pt.Executor("async" if n % 2 else "sync") as executor:
                    for step in range(40):
                        amount, choice = draw.randrange(1, 9), draw.randrange(12)
                        if choice < 2:
                            a.assign_add(amount)
                            added += amount
                        elif choice < 4:
                            transfer(pt.asarray(amount))
                            moved += amount
                        elif choice < 6:
                            reduce(both.pack([amount, 1]))
                            reduced += amount + 1
                        elif choice < 9:
                            with pt.device(draw.choice([None, "CPU:1", custom])):
                                size = draw.choice([5, 100_000])
                                assert int(pt.sum(pt.arange(size) * amount)) == amount * size * (size - 1) // 2
                        elif choice == 9:
                            fails(pt.errors.InvalidArgument, executor, lambda: transfer(pt.asarray(-amount)))
                        elif choice == 10:
                            fails(pt.errors.InvalidArgument, executor, lambda: reduce(both.pack([1, -amount])))
                        elif step % 4 == 0:
                            fails(pt.errors.Cancelled, executor, cancelled)
                        if step == 20 and n in (0, 5):
                            ctx.clear_caches()
                totals.append((added + moved, -moved, reduced, reduced))

            threads = [threading.Thread(target=work, args=(n,)) for n in range(8)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            assert len(totals) == 8
            assert [int(x) for x in (a, b, *both.unpack(shared))] == np.sum(totals, axis=0).tolist()
        return weakref.ref(ctx)

    def live_values():
        pt.context().clear_caches()
        return sum(type(each) is Value for each in gc.get_objects())

    pt.random.default
    before = live_values()
    context = stress(0)
    leaked, stats = live_values() - before, pt.context().cache_stats()
    print(leaked, context(), stats["kernels"], stats["bytes"], threading.active_count())
"""


def test_eight_threads_end_with_right_sums_and_leak_nothing():
    assert python(PROGRAM) == "0 None 0 0 1\n"

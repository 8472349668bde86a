"""Checkpoints in a bucket on loopback, at 30 ms a request, and on a mount at 30 ms an open.

python -m benchmarks.buckets [SECTION ...] [--scheme gs] [--scale 0.1] [--repeats 5]

S3 is moto, or the MinIO program that FNOPT_TEST_MINIO names. GCS is the tests' stand-in.
"""

import itertools
import logging
import os
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import tensorstore as ts

from benchmarks.measuring import in_new_process, peak_mib, print_round_trips, round_trips, timed
from benchmarks.options import parse_sections, parser_for
from fnopt import checkpoint
from fnopt._storage import locate
from tests.storage import bucket_faults, servers

LATENCY = 0.03


def arrays(count, size):
    rng = np.random.default_rng(0)
    return {f"array{i}": rng.random(size // 4, np.float32) for i in range(count)}


def large(scale):
    return arrays(20, int(10**7 * scale))


def slow_down(cloud):
    cloud.hook = lambda request: time.sleep(LATENCY) or cloud.forward(request)


def requests(cloud, bucket, args):
    def count(label, function, *arguments, **options):
        cloud.log.clear()
        function(*arguments, **options)
        sent, received = ([getattr(x, way) for x in cloud.log] for way in ("sent", "received"))
        sizes = (f"{size / 1e6:12.2f}" for size in (sum(sent), max(sent), sum(received)))
        print(f"  {label:40}{len(cloud.log):8}", *sizes)

    slow_down(cloud)
    print("Requests, and MB sent, in the largest object, and received")
    for name, tree in ("small", arrays(int(2000 * args.scale), 4096)), ("large", large(args.scale)):
        url, size = f"{bucket}/{name}", sum(x.nbytes for x in tree.values()) / 1e6
        count(f"First save of {len(tree):,} arrays, {size:.0f} MB", checkpoint.save, url, tree)
        count("Load", checkpoint.load, url)
        if name == "large":
            count("Load of a tenth", checkpoint.load, url, keys=["array3", "array11"])
        count("Overwrite", checkpoint.save, url, tree, overwrite=True)
        locate(url).delete()
    run, state = f"{bucket}/run", arrays(4, 4096)
    manager = checkpoint.Manager(run, keep=3)
    for step in range(4):
        manager.save(step, state)
    count("Manager.save, which prunes a step", manager.save, 4, state)
    count("Manager.resume, in a new job", checkpoint.Manager(run).resume, state)


def raw_save(url, tree):
    store = _store(url)
    for write in [store.write(name, x.tobytes()) for name, x in tree.items()]:
        write.result()


def raw_load(url, tree):
    store = _store(url)
    reads = {name: store.read(name) for name in tree}
    return {name: np.frombuffer(read.result().value, np.float32) for name, read in reads.items()}


def _store(url):
    return ts.KvStore.open(locate(url).kvstore(), context=locate(url).context()).result()


def _race(bucket, scale, repeats):
    tree = large(scale)
    peers = {
        "fnopt": (lambda url: checkpoint.save(url, tree), checkpoint.load),
        "raw": (lambda url: raw_save(url, tree), lambda url: raw_load(url, tree)),
    }
    return round_trips(
        peers, tree, repeats, lambda name: f"{bucket}/{name}", lambda url: locate(url).delete()
    )


def speed(cloud, bucket, args):
    slow_down(cloud)
    medians = in_new_process(_race, bucket, args.scale, args.repeats)
    print(f"{200 * args.scale:.0f} MB: seconds to save and to load, and as multiples of raw's")
    print_round_trips(medians, "raw")


def _peak(url, scale, is_save):
    checkpoint.save(f"{url}-warm", arrays(1, 4096), overwrite=True)
    if is_save:
        return peak_mib(checkpoint.save, url, large(scale))[0]
    peak, tree = peak_mib(checkpoint.load, url)
    return peak - sum(x.nbytes for x in tree.values()) / 2**20


def memory(cloud, bucket, args):
    slow_down(cloud)
    print("Peak MiB beyond the tree, to save and to load")
    for scale in (args.scale, 3 * args.scale, 6 * args.scale):
        peaks = [in_new_process(_peak, f"{bucket}/tree", scale, saves) for saves in (True, False)]
        locate(f"{bucket}/tree").delete()
        print(f"  {200 * scale:6.0f} MB", *(f"{peak:8.0f}" for peak in peaks))


def _race_on_mount(folder, scale, repeats):
    import orbax.checkpoint as ocp

    peers = {"fnopt": (checkpoint.save, checkpoint.load), "Orbax": (ocp.v1.save, ocp.v1.load)}
    tree, seconds = arrays(32, int(2**24 * scale)), {name: [] for name in peers}
    for name, (save, _) in peers.items():
        save(folder / name, tree)
    for _, (name, (_, load)) in itertools.product(range(repeats), peers.items()):
        loading, loaded = timed(load, folder / name)
        assert all(np.array_equal(loaded[key], tree[key]) for key in tree), name
        seconds[name].append(loading)
    return {name: np.median(times) for name, times in seconds.items()}


def mount(_cloud, _bucket, args):
    with tempfile.TemporaryDirectory() as folder:
        library, source = f"{folder}/slow_open.so", Path(__file__).with_name("slow_open.c")
        command = ["cc", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", source, "-o", library]
        subprocess.run(command, check=True)
        with mock.patch.dict(os.environ, LD_PRELOAD=library):
            slow = Path(folder, "slow-mount").resolve()
            medians = in_new_process(_race_on_mount, slow, args.scale, args.repeats)
    print(f"{512 * args.scale:.0f} MiB at 30 ms an open: seconds to load")
    for name, seconds in medians.items():
        print(f"  {name:10}{seconds:8.2f}{seconds / medians['fnopt']:8.2f}x")


def faults(cloud, bucket, _):
    with bucket_faults.quick_retries():
        _tabulate("faults, and what each left", bucket_faults.faults(cloud, bucket))


def rivals(cloud, bucket, args):
    outcomes = bucket_faults.rivals(cloud, bucket)
    outcomes += bucket_faults.races(cloud, bucket, 10 * args.repeats)
    _tabulate("races, and what each side got", outcomes)


def _tabulate(title, outcomes):
    print(f"{outcomes.total()} {title}. None lost or garbled a checkpoint.")
    for (scene, *rest), number in sorted(outcomes.items()):
        print(f"  {scene:22}{', '.join(rest):20}{number:5}")


def main():
    parser = parser_for(__doc__, repeats=3)
    parser.add_argument("--scheme", choices=("s3", "gs"), default="s3")
    sections, args = parse_sections(parser, requests, speed, memory, mount, faults, rivals)
    logging.disable()  # Faults are warned of, by the hundred.
    with servers.cloud() as cloud:
        cloud.gcs.page = 1000  # As on the real one.
        for section in sections:
            cloud.reset()
            section(cloud, cloud.new_bucket(args.scheme), args)


if __name__ == "__main__":
    main()

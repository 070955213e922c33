"""Runs a sweep on a Ray cluster of its own: `python -m tests.support.ray_cluster FOLDER ARGUMENT...`.

The cluster has two nodes on loopback. One worker is killed when it gets to the batch size 7.
"""

import os
import sys
import tempfile
from pathlib import Path

from algosel import cli
from algosel.algorithms import registry
from tests.support.toy_cpu import Victim


def offline(home):
    """The environment in which Ray contacts nothing but this machine."""
    # Without this file Ray asks the clouds' metadata services where it is, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # or it reports that they are off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, rather than the route to a public name server
    }


def main(folder, *arguments):
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # The dashboard's process is what makes those requests, and `include_dashboard=False` still starts it.
    Node.start_api_server = lambda *_, **__: None
    assert (Path.home() / "ray_bootstrap_config.yaml").exists(), "run this in the environment `offline`"
    node = {
        "node_ip_address": "127.0.0.1", "num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 << 20,
        "resources": {"TPU": 0},  # a TPU that is detected is looked up in the metadata service
    }  # fmt: skip
    registry.ALGORITHMS["cpu"] = (Victim(Path(folder), n=7, whom="parent"),)
    with tempfile.TemporaryDirectory() as short:  # the paths of its sockets have a limit
        os.environ["RAY_TMPDIR"] = short
        cluster = Cluster()
        try:
            cluster.add_node(**node, include_dashboard=False, no_monitor=True)
            cluster.add_node(**node)
            return cli.run(["sweep", "--ray", cluster.address, *arguments])
        finally:
            cluster.shutdown()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

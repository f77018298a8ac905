"""Single agents on loopback, started from a real plan, so that a test can play the rest of their gang."""

import os
import resource
import selectors
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from rankup import Job
from rankup.backends.local.nodes import free_ports
from rankup.plan import build
from support.cluster import until

WAITER = "import os, sys, time\nprint('training')\nwhile not os.path.exists(sys.argv[1]): time.sleep(0.1)"


class Agent:
    def __init__(self, files, output, variables):
        self.folder = tempfile.mkdtemp(dir="/tmp")  # a Unix socket's path must be short
        output.mkdir(exist_ok=True)
        self._log = output / "log"
        env = os.environ | variables | {"RANKUP_FILES": str(files), "RANKUP_DIR": self.folder}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(["sh", files / "node.sh"], env=env, stdout=log, stderr=log)

    def log(self):
        return self._log.read_text()

    def __enter__(self):
        until(Path(self.folder, "env").exists, "the agent to start")
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder)


class Lead(Agent):
    """Node 0, with one real rank that trains until `finish`."""

    key, run_id = "the key", "played"

    def __init__(self, folder, nodes, procs=1):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        folder.mkdir(exist_ok=True)
        self._files, self._finish = folder, folder / "finish"
        command = [sys.executable, "-c", WAITER, str(self._finish)]
        job = Job(name=self.run_id, nodes=nodes, gpus=0, launcher="none", command=command)
        plan = build(job, ports=free_ports("control"))
        for name, content in (plan.files | plan.programs).items():
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        self.port = plan.ports["control"]
        self._variables = {setting.name: setting.value for setting in plan.env} | {
            "NPROC_PER_NODE": str(procs),
            "MASTER_ADDR": "127.0.0.1",
            "RANKUP_KEY": self.key,
        }
        super().__init__(folder, folder, self._variables | {"NODE_RANK": "0", "RANKUP_BIND": "127.0.0.1"})

    def member(self, folder, address):
        """Node 1, which listens for knocks as it does in a pod."""
        own = {"NODE_RANK": "1", "RANKUP_BIND": address, "RANKUP_PEERS": "127.0.0.1%d"}
        return Agent(self._files, folder, self._variables | own)

    def finish(self):
        self._finish.touch()


def serve(nodes):
    """Pass the lead's messages to played nodes, each of which hangs up once it has the verdict."""
    with selectors.DefaultSelector() as selector:
        for node in nodes:
            selector.register(node.sock, selectors.EVENT_READ, node)
        while selector.get_map():
            for key, _ in selector.select():
                if not _read(key.data):
                    selector.unregister(key.fileobj)
                    key.data.sock.shutdown(socket.SHUT_WR)


def _read(node):
    data = node.sock.recv(1 << 16)
    node.reader.feed(data)
    while (message := node.reader.take()) is not None:
        if getattr(getattr(message, "journal", None), "verdict", None):
            return False
        node.on(message)
    return bool(data)

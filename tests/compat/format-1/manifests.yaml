apiVersion: v1
kind: ConfigMap
metadata:
  name: old
  labels: {app.kubernetes.io/managed-by: rankup, rankup.dev/run: old, rankup.dev/name: old, rankup.dev/format: "1"}
  annotations:
    rankup.dev/run-record: '{"name":"old","nodes":2,"launcher":"none","retries":1,"metrics":{"loss":"loss (\\S+)"},"results":"/out"}'
data:
  node.sh: |
    export RANKUP_FILES="${RANKUP_FILES:-/rankup}" RANKUP_DIR="${RANKUP_DIR:-/run/rankup}"
    export NODE_RANK="${NODE_RANK:-${JOB_COMPLETION_INDEX:-${PET_NODE_RANK:-${RANKUP_POD##*-}}}}"
    restore() { for f in env attempt; do [ ! -e "$RANKUP_DIR/$f" ] || . "$RANKUP_DIR/$f"; done; }
    enter() { restore; cd "${RANKUP_WORKDIR:-.}"; exec "$@"; }
    prepare() { export RANKUP_WORKDIR="$PWD"; (umask 077; POSIXLY_CORRECT=1; export -p >"$RANKUP_DIR/env"); }
    launch() {
      restore; cd "$RANKUP_WORKDIR"; set -- sh "$RANKUP_FILES/node.sh" rank
      exec "$@"
    }
    rank() { exec ${RANKUP_PYTHON:+"$RANKUP_PYTHON" -IS "$RANKUP_FILES/supervisor.py" rank} python -c 'import os, time
    def wait_for_word():
        while not os.path.exists("/out/fail-" + os.environ["RANKUP_ATTEMPT"]) or os.environ["NODE_RANK"] == "0":
            time.sleep(0.2)
    print("loss", 2 - int(os.environ["RANKUP_ATTEMPT"]))
    wait_for_word()
    import no_such_module
    '; }
    case "$1" in stop | stacks | alive | "") ;; *) set -e; "$@"; exit ;; esac
    export RANKUP_CONFIG='{"port": 27500, "retries": 1, "start_timeout": 1800}'
    for py in python3 python; do $py -ISc "import json, sys; sys.exit(sys.version_info < (3, 8))" 2>/dev/null &&
      exec $py -IS "$RANKUP_FILES/supervisor.py" "$@"; done
    [ -z "$1" ] || { [ "$1" = alive ]; exit; }
    echo '[rankup] {"message": "no supervisor on this node (the image has no Python 3.8 or later): no rank prefixes, gang stop, retries, timeouts or stacks", "event": "bare"}'
    set -e; echo "export RANKUP_ATTEMPT=${RANKUP_FIRST_ATTEMPT:-0}" >"$RANKUP_DIR/attempt"; prepare; launch
  supervisor.py: |
    """rankup's supervisor: one per node, in the user's image, on Python 3.8 with the standard library alone.

    Every node connects to the lead (node 0, or a launcher pod). The lead starts an attempt once all are ready, and at
    the first fault has every node halt, then exit or start again in place. Each node keeps the attempt count, so a
    replaced lead learns it back. Nothing received over the network is ever run.

        supervisor.py                    supervise this node
        supervisor.py rank COMMAND...    run one rank, and report to this node's supervisor
        supervisor.py stop|stacks|alive  ask this node's supervisor
    """

    from __future__ import annotations

    import contextlib
    import fcntl
    import json
    import os
    import queue
    import random
    import re
    import resource
    import select
    import selectors
    import shlex
    import signal
    import socket
    import struct
    import subprocess
    import sys
    import termios
    import threading
    import time
    from typing import Any, Callable, Dict, Iterator

    Message = Dict[str, Any]

    DIR = os.environ.get("RANKUP_DIR", "")
    LAUNCHER = -1  # the index of a launcher pod, which holds no ranks
    FROZEN_AFTER = float(os.environ.get("RANKUP_FROZEN_AFTER", 30))
    LINGER = 15  # seconds for which a failed node tries to tell those that have yet to connect
    ECHO_WAIT = 3  # seconds for which a consequence waits for its cause to be reported
    GRACE = {"stopped": 100, "terminated": 100, "timeout": 100}  # seconds to checkpoint; a broken gang gets 3
    FINAL = ("stopped", "timeout", "start-timeout", "fallback", "setup")
    ECHO = re.compile(rb"(?i)connection (closed|reset) by|ncclRemoteError|remote process exited|broken pipe|been shut down")

    # Imported by each rank's Python. SIGURG is ignored by default, so asking for stacks can never end a process.
    SITECUSTOMIZE = """\
    import faulthandler, os, signal, sys
    key = "%d.%s" % ("TORCHELASTIC_RUN_ID" in os.environ, os.environ.get("RANK") or os.environ.get("NODE_RANK"))
    if os.environ.get("RANKUP_STACKS") != key:
        os.environ["RANKUP_STACKS"] = key
        dump = open(os.path.join(os.path.dirname(__file__), "stacks.%s.%d" % (key, os.getpid())), "a")
        faulthandler.register(signal.SIGURG, dump)
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize
    except ImportError:
        sys.modules["sitecustomize"] = ours
    """

    now = time.monotonic


    def spawn(function: Callable[..., None], *args: Any) -> threading.Thread:
        thread = threading.Thread(target=function, args=args, daemon=True)
        thread.start()
        return thread


    def fault(reason: str, message: str, at: int | None = None, **more: Any) -> Message:
        return {"reason": reason, "message": message, "at": at, "rank": None, "code": None, **more}


    def title(index: int) -> str:
        return "the launcher" if index == LAUNCHER else f"node {index}"


    def ending(code: int) -> str:
        with contextlib.suppress(ValueError):
            return f"was killed by {signal.Signals(code - 128).name} (code {code})"
        return f"exited with code {code}"


    def kill_group(group: int, number: int) -> bool:
        try:
            os.killpg(group, number)
        except OSError:
            return False
        return True


    def processes(part: str) -> Iterator[tuple[int, bytes]]:
        for name in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
            with contextlib.suppress(OSError), open(f"/proc/{name}/{part}", "rb") as stream:
                yield int(name), stream.read()


    def sweep(mark: bytes) -> None:
        """Kill this node's processes that have `mark` in their environment, whatever session they moved to."""
        ours = b"\0RANKUP_DIR=" + os.fsencode(DIR) + b"\0"
        for pid, environ in processes("environ"):
            if ours in b"\0" + environ and mark in environ and pid != os.getpid():
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)


    def resolve(name: str, insist: bool = False) -> str | None:
        """The address of `name`, asked for only once it exists, because cluster DNS caches a miss for 30 s.

        The cache is keyed by query type too, so queries of random unused types find out for free.
        """
        with contextlib.suppress(OSError, IndexError):
            with open("/etc/resolv.conf") as stream:
                settings = [line.split() for line in stream]
            server = [words[1] for words in settings if words[:1] == ["nameserver"]][:1]
            domains = [domain for words in settings if words[:1] == ["search"] for domain in words[1:4]]
            services = [domain for domain in domains if domain.startswith("svc.")]
            numeric = re.fullmatch(r"[\d.]+|.*:.*", name)
            if services and not numeric and not insist and exists(f"kubernetes.default.{services[0]}", server[0]):
                full = [f"{name}.{domain}" for domain in domains] + [name] * name.endswith(services[0])
                name = next((candidate + "." for candidate in full if exists(candidate, server[0])), "")
        with contextlib.suppress(OSError):
            return str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0]) if name else None
        return None


    def exists(name: str, server: str) -> bool:
        labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
        query = struct.pack(">6H", random.getrandbits(16), 0x100, 1, 0, 0, 0) + labels
        with datagrams(server) as udp:
            udp.settimeout(2)
            udp.sendto(query + struct.pack(">BHH", 0, random.randint(1000, 32000), 1), (server, 53))
            return udp.recv(512)[3] & 15 == 0


    def datagrams(address: str) -> socket.socket:
        return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)


    def bind(kind: int, host: str, port: int) -> socket.socket:
        both = not host and socket.has_dualstack_ipv6()
        sock = socket.socket(socket.AF_INET6 if both else socket.AF_INET, kind)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if both:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind((host, port))
        return sock


    class Link:
        """JSON lines over a socket. The handler gets each message, and `closed` at the end."""

        def __init__(self, node: Node, sock: socket.socket, handler: Callable[[Link, Message], None]) -> None:
            self.selector, self.sock, self.handler = node.selector, sock, handler
            self.buffer, self.heard = b"", now()
            self.peer: Message = {}
            sock.settimeout(5)
            self.selector.register(sock, selectors.EVENT_READ, self.read)

        def send(self, op: str, **fields: Any) -> None:
            with contextlib.suppress(OSError):  # the reader finds out
                self.sock.sendall(json.dumps({"op": op, **fields}).encode() + b"\n")

        def read(self) -> None:
            data, messages = b"", []
            with contextlib.suppress(OSError, ValueError):
                received = self.sock.recv(1 << 16)
                *lines, self.buffer = (self.buffer + received).split(b"\n")
                messages = [message for message in map(json.loads, lines) if isinstance(message, dict)]
                data, self.heard = received, now()
            if not data or len(self.buffer) > 1 << 24:
                self.close()
                messages = [{"op": "closed"}]
            for message in messages:
                self.handler(self, message)

        def close(self) -> None:
            if self.sock.fileno() >= 0:
                self.selector.unregister(self.sock)
                self.sock.close()


    class Output:
        """The node's log. Only threads write to it, so a blocked reader never looks like a frozen node."""

        def __init__(self) -> None:
            self.lock = threading.Lock()
            self.events: queue.Queue[bytes] = queue.Queue()
            self.active, self.written = now(), 0
            self.sockets = self.gpudirect = False
            self.muted = False  # a launcher that is being killed has only misleading things to say
            self.channels_since: float | None = None
            spawn(self.write_events)

        def write(self, data: bytes) -> None:
            with self.lock, contextlib.suppress(OSError):
                self.written += len(data)
                view = memoryview(data)
                while view:
                    view = view[os.write(1, view) :]

        def drain(self) -> None:
            """containerd drops what is still on its way when a container ends: the very lines that say why."""
            self.events.join()
            deadline = now() + 10
            with contextlib.suppress(OSError):
                while fcntl.ioctl(1, termios.FIONREAD, bytes(4)) != bytes(4) and now() < deadline:
                    time.sleep(0.05)
            time.sleep(1 if self.written > 1 << 14 else 0)  # for the buffers beyond this pipe

        def write_events(self) -> None:
            while True:
                self.write(self.events.get())
                self.events.task_done()

        def pump(self, source: int | str, prefix: bytes, tail: bytearray) -> None:
            """Copy whole lines. A progress bar, which never ends its line, is sampled every 2 s."""
            fd = os.open(source, os.O_RDONLY) if isinstance(source, str) else source
            pending, sampled = bytearray(), now()
            while True:
                data = os.read(fd, 1 << 16)
                pending += data
                self.active = now()
                end = pending.rfind(b"\n") + 1 if b"\n" in data else 0
                if not end and b"\r" in data and now() - sampled > 2:
                    end, sampled = len(pending), now()
                if not data or len(pending) > 1 << 24:
                    end = len(pending)
                if end:
                    text = bytes(pending[: end - pending.endswith(b"\n", 0, end)])
                    del pending[:end]
                    tail[:] = (tail + text[-2000:])[-2000:]
                    self.inspect(text)
                    if prefix:  # PyTorch puts the same prefix on its tracebacks
                        text = (prefix + text.replace(b"\n", b"\n" + prefix)).replace(prefix + prefix, prefix)
                    if prefix or not self.muted:
                        self.write(text + b"\n")
                if not data:
                    return os.close(fd)

        def inspect(self, text: bytes) -> None:
            if b"NCCL INFO" in text:
                self.sockets |= b"Using network Socket" in text
                self.gpudirect |= b"/GDRDMA" in text
                if b"] via NET/" in text:
                    self.channels_since = self.channels_since or now()


    class Lead:
        """Decides when the gang starts, and what a fault means for it."""

        def __init__(self, node: Node) -> None:
            self.node, self.config = node, node.config
            self.members: dict[int, Link] = {}
            self.wanted = {*range(int(os.environ["NNODES"])), node.index}
            self.told: set[int] = set()
            self.running, self.attempt = False, 0
            self.verdict: Message | None = None
            self.echo: tuple[float, Message] | None = None
            self.since = self.reported = now()
            self.emptied = self.ticked = 0.0
            self.asking: list[Link] = []
            self.stacks: dict[int, Message] = {}
            self.listener = node.listen(bind(socket.SOCK_STREAM, node.bind_host, node.port), self.on_message)
            if os.environ.get("RANKUP_PEERS"):
                spawn(self.knock)

        def knock(self) -> None:
            """Tell absent nodes this address: for 30 s DNS still gives them that of a replaced lead."""
            while self.verdict is None:
                time.sleep(0.5)
                missing = [] if self.running else sorted(self.wanted - set(self.members))
                for index in random.sample(missing, min(32, len(missing))):
                    address = resolve(os.environ["RANKUP_PEERS"].replace("%d", str(index)))
                    if address:
                        with contextlib.suppress(OSError), datagrams(address) as udp:
                            udp.sendto(self.node.run.encode(), (address, self.node.port))

        def broadcast(self, op: str, **fields: Any) -> None:
            for link in self.members.values():
                link.send(op, **fields)

        def on_message(self, link: Link, message: Message) -> None:
            op, index = message.get("op"), link.peer.get("node", "stranger")
            if op == "hello" and message.get("run") == self.node.run and message.get("node") in list(self.wanted):
                self.welcome(link, message)
            elif self.members.get(index) is not link:
                link.close()
            elif op == "closed":
                self.drop(index, fault("lost", f"{title(index)} was lost: its connection broke", index))
            elif op == "fault":
                link.peer["ready"] = False
                self.on_fault(message["fault"])
            elif op == "ask":
                self.asking.append(link)
                self.stacks = {}
                self.broadcast("dump")
            elif op == "dumped":
                self.stacks[index] = message["stacks"]
            elif op == "state":
                link.peer.update(message)

        def welcome(self, link: Link, hello: Message) -> None:
            index, link.peer = hello["node"], hello
            if index in self.members:
                self.drop(index, fault("lost", f"{title(index)} was lost and came back", index))
            self.members[index] = link
            self.told.add(index)
            with contextlib.suppress(OSError):
                link.sock.sendall(b"+")
            if self.verdict:
                link.send("halt", **self.verdict)

        def drop(self, index: int, cause: Message) -> None:
            if self.members[index].peer["op"] != "hello":  # else it only gave up on a slow greeting
                self.on_fault(cause)
            self.members.pop(index).close()

        def on_fault(self, cause: Message) -> None:
            if self.verdict or not (self.running or self.node.is_final(cause, waiting=True)):
                return
            if cause.pop("echo", False):
                self.echo = self.echo or (now(), cause)
            else:
                self.halt(cause, self.node.is_final(cause))

        def halt(self, cause: Message | None, final: bool) -> None:
            self.running, self.echo, self.since = False, None, now()
            self.verdict = {"fault": cause, "final": True} if final else None
            for link in self.members.values():
                link.peer["ready"] = False
            self.broadcast("halt", fault=cause, final=final)

        def tick(self, beat: bool) -> None:
            if beat:
                self.broadcast("beat")
            if now() - self.ticked < len(self.wanted) / 2000:  # every message wakes it, and this looks at every node
                return
            self.ticked = now()
            for index, link in list(self.members.items()):
                if now() - link.heard > FROZEN_AFTER:
                    self.drop(index, fault("frozen", f"{title(index)} has not answered for {FROZEN_AFTER:g} s", index))
            if self.asking and all(i in self.stacks or now() - link.heard > 5 for i, link in self.members.items()):
                merged = {rank: text for part in self.stacks.values() for rank, text in part.items()}
                while self.asking:
                    self.asking.pop().send("answer", stacks=merged)
            if self.running:
                self.watch([link.peer for link in self.members.values()])
            elif not self.verdict and not self.node.leaving:
                self.gather()

        def watch(self, peers: list[Message]) -> None:
            timeout, stall = self.config.get("timeout"), self.config.get("stall_timeout")
            current = [peer for peer in peers if peer.get("started") == self.attempt]
            if self.echo:
                if now() - self.echo[0] > ECHO_WAIT:
                    self.on_fault(self.echo[1])
            elif sum(peer["done"] for peer in current) == len(self.wanted):
                self.halt(None, True)
            elif timeout and self.node.elapsed() > timeout:
                self.on_fault(fault("timeout", f"the run passed its timeout of {timeout:g} s"))
            elif stall and current and min(peer["silent"] for peer in current) > stall:
                self.on_fault(fault("stall", f"no rank has printed for {stall:g} s"))

        def gather(self) -> None:
            missing = sorted(self.wanted - {index for index, link in self.members.items() if link.peer["ready"]})
            shown = ", ".join(map(title, missing[:8])) + f" and {len(missing) - 8} more" * (len(missing) > 8)
            if not missing:
                self.start()
            elif now() - self.since > self.config["start_timeout"]:
                message = f"{shown} did not get ready within the start_timeout of {self.config['start_timeout']:g} s"
                self.on_fault(fault("start-timeout", message, missing[0] if len(missing) == 1 else None))
            elif now() - max(self.since, self.reported) > 30:
                self.reported = now()
                self.node.emit("waiting", f"waiting for {shown}", missing=missing[:8])

        def start(self) -> None:
            counts = {key: max(m.peer[key] for m in self.members.values()) for key in ("attempt", "used", "elapsed")}
            addresses = {index: link.peer["address"] for index, link in self.members.items()}
            for index in self.wanted - {self.node.index}:  # the lead reaches itself by loopback
                addresses[self.node.index] = self.members[index].peer["lead"]
            with open(f"{DIR}/hostfile", "w") as hostfile:
                for index in sorted(self.wanted - {LAUNCHER}):
                    host = self.members[index].peer["host"] or addresses[index]
                    hostfile.write(f"{host} slots={os.environ['NPROC_PER_NODE']}\n")
            self.running, self.attempt = True, counts["attempt"]
            self.broadcast("start", master=addresses[0], **counts)

        def may_exit(self) -> bool:
            """After a verdict, stay until the others have it."""
            waited = now() - self.since
            others = set(self.members) - {self.node.index}
            if self.verdict and self.node.index == LAUNCHER and (others or not self.emptied):
                self.emptied = now()
            # When a launcher ends, its operator deletes the workers that it still takes for running, logs and all.
            settled = self.told == self.wanted and not others and now() - self.emptied > 6
            return not self.verdict or settled or waited > LINGER + GRACE["stopped"] * bool(others)


    class Node:
        """Runs this node's share of each attempt. Its phases: preparing, ready, running, halting, finished."""

        def __init__(self) -> None:
            self.config: Message = json.loads(os.environ["RANKUP_CONFIG"])
            self.index = LAUNCHER if os.environ.get("RANKUP_ROLE") == "launcher" else int(os.environ["NODE_RANK"])
            self.lead_index = LAUNCHER if os.environ.get("RANKUP_LEAD") or self.index == LAUNCHER else 0
            self.run, self.port = os.environ.get("RANKUP_RUN_ID", ""), self.config["port"]
            self.bind_host = os.environ.get("RANKUP_BIND", "")
            self.selector, self.output = selectors.DefaultSelector(), Output()
            self.calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
            self.attempt, self.used = int(os.environ.get("RANKUP_FIRST_ATTEMPT") or 0), 0
            self.started: int | None = None
            self.began: float | None = None
            self.phase, self.since = "preparing", now()
            self.cause: Message | None = None
            self.final = self.leaving = self.done = self.reached = self.abandoned = False
            self.link: Link | None = None
            self.knocked: str | None = None
            self.ranks: list[Link] = []
            self.askers: list[Link] = []
            self.pumps: list[threading.Thread] = []
            self.stopped_since: float | None = None
            self.child: subprocess.Popen[bytes] | None = None
            self.services: int | None = None  # the process group of what set-up left running, such as sshd
            self.lead: Lead | None = None

        def emit(self, event: str, message: str, **fields: Any) -> str:
            attempt = self.attempt if self.started is None else self.started
            text = json.dumps({"message": message, "event": event, "node": self.index, "attempt": attempt, **fields})
            self.output.events.put(f"[rankup] {text}\n".encode())
            return text

        def listen(self, sock: socket.socket, handler: Callable[[Link, Message], None]) -> socket.socket:
            def accept() -> None:
                with contextlib.suppress(OSError):
                    Link(self, sock.accept()[0], handler)

            sock.listen(4096)
            self.selector.register(sock, selectors.EVENT_READ, accept)
            return sock

        def elapsed(self) -> float:
            return 0 if self.began is None else now() - self.began

        def state(self) -> Message:
            counts = {
                "attempt": self.attempt,
                "used": self.used,
                "elapsed": self.elapsed(),
                "started": self.started,
            }
            return {
                "ready": self.phase == "ready",
                "done": self.done,
                "silent": now() - self.output.active,
                **counts,
            }

        def is_final(self, cause: Message, waiting: bool = False) -> bool:
            """A pod that was taken away costs no retry, and neither does a fault between attempts."""
            if cause["reason"] in FINAL:
                return True
            gone = cause["reason"] in ("terminated", "lost", "frozen") and cause["rank"] is None
            if gone and os.environ.get("RANKUP_REPLACED") == "0":  # no controller makes a new pod
                return True
            if cause["reason"] == "terminated":
                return not self.config["retries"]
            return not self.config["retries"] if waiting else bool(self.used >= self.config["retries"])

        # Finding the lead

        def seek(self) -> None:
            name = "127.0.0.1" if self.lead else os.environ.get("RANKUP_LEAD") or os.environ["MASTER_ADDR"]
            insisted = now()
            while not self.leaving:
                insist = now() - insisted > 60  # in case this DNS server does not behave as `resolve` expects
                insisted = now() if insist else insisted
                address, self.knocked = self.knocked or resolve(name, insist), None
                with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
                    if address:
                        sock = cleanup.enter_context(socket.create_connection((address, self.port), 1))
                        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        sock.settimeout(5)
                        hello = {
                            "op": "hello",
                            "run": self.run,
                            "node": self.index,
                            "lead": address,
                            **self.state(),
                        }
                        hello.update(address=sock.getsockname()[0], host=os.environ.get("RANKUP_HOST"), ready=False)
                        sock.sendall(json.dumps(hello).encode() + b"\n")
                        if sock.recv(1) == b"+":
                            cleanup.pop_all()
                            return self.calls.put(lambda: self.on_linked(sock))  # noqa: B023
                time.sleep(0.2 + int(os.environ["NNODES"]) / 500)  # spares the cluster's DNS

        def hear_knocks(self, udp: socket.socket) -> None:
            while True:
                data, sender = udp.recvfrom(256)
                if data == self.run.encode():
                    self.knocked = sender[0].replace("::ffff:", "")

        def on_linked(self, sock: socket.socket) -> None:
            self.link, self.reached = Link(self, sock, self.on_lead), True
            self.link.send("state", **self.state())
            if self.final and self.cause:
                self.link.send("fault", fault=self.cause)

        def on_lead(self, link: Link, message: Message) -> None:
            op = message["op"]
            if op == "start" and self.phase == "ready":
                self.start(message)
            elif op == "halt":
                self.halt(message["fault"], message["final"])
            elif op == "dump":
                link.send("dumped", stacks=self.dump_stacks())
            elif op == "answer":
                while self.askers:
                    self.askers.pop().send("answer", stacks=message["stacks"])
            elif op == "closed":
                self.lose_lead("lost", "was lost: its connection broke")

        def lose_lead(self, reason: str, what: str) -> None:
            if self.link:
                self.link.close()
            self.link, self.knocked = None, None
            cause = fault(reason, f"{title(self.lead_index)} {what}", self.lead_index)
            if self.phase == "running" or self.is_final(cause, waiting=True):
                self.halt(cause, self.is_final(cause))
            if not self.final:
                self.since = now()
                spawn(self.seek)

        def report(self, cause: Message) -> None:
            if self.lead:
                self.lead.on_fault(dict(cause))
            elif self.link:
                self.link.send("fault", fault=cause)
            if not self.link or cause["reason"] in ("terminated", "stopped"):
                self.halt(cause, self.is_final(cause, waiting=self.phase != "running"))

        def on_sigterm(self) -> None:
            if not self.leaving and not self.final:
                self.leaving = True
                if self.lead:
                    self.selector.unregister(self.lead.listener)
                    self.lead.listener.close()
                self.report(fault("terminated", f"{title(self.index)} got SIGTERM from outside", self.index, code=143))

        def on_stop(self) -> None:
            self.report(fault("stopped", "the run was stopped"))

        def on_abandoned(self) -> None:
            """Nobody waits for this run any more, so even a halt in progress loses its grace."""
            self.halt(fault("lost", "the program that started this run has gone"), True)
            self.abandoned = True

        # An attempt

        def run_script(self, step: str) -> None:
            source, sink = os.pipe()
            command = ["sh", os.path.join(os.path.dirname(__file__), "node.sh"), step]
            self.child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, start_new_session=True
            )
            os.close(sink)
            self.pumps.append(spawn(self.output.pump, source, b"", bytearray()))

        def start(self, order: Message) -> None:
            self.started = self.attempt = order["attempt"]
            self.used, self.began = order["used"], now() - order["elapsed"]
            self.phase, self.done, self.cause = "running", False, None
            self.output.active, self.output.muted = now(), False
            with open(f"{DIR}/attempt", "w") as exports:
                exports.write(f"export MASTER_ADDR={shlex.quote(order['master'])} RANKUP_ATTEMPT={self.attempt:d}\n")
            procs = int(os.environ["NPROC_PER_NODE"])
            ranks = None if self.index == LAUNCHER else [self.index * procs, (self.index + 1) * procs - 1]
            self.emit("started", f"attempt {self.attempt} started on {title(self.index)}", ranks=ranks)
            if self.lead or not self.config.get("mpi"):
                self.run_script("launch")
            else:
                self.done = True  # mpirun, on the lead, speaks for these ranks

        def on_local(self, link: Link, message: Message) -> None:
            op, rank = message["op"], link.peer.get("rank")
            if op == "rank" and self.phase == "running" and message["attempt"] == self.attempt:
                link.peer = {**message, "tail": bytearray()}
                link.peer["pump"] = spawn(
                    self.output.pump, message["fifo"], b"[rank%d]: " % message["rank"], link.peer["tail"]
                )
                self.pumps.append(link.peer["pump"])
                self.ranks.append(link)
                link.send("go")
            elif op == "group":
                link.peer["group"] = message["group"]
            elif op in ("exit", "closed") and link in self.ranks and "code" not in link.peer:
                code = link.peer["code"] = message.get("code", 137)
                if code and self.phase == "running" and not message.get("signalled"):
                    link.peer["pump"].join(0.3)
                    echo = op == "closed" or bool(ECHO.search(bytes(link.peer["tail"])))
                    text = f"rank {rank} {ending(code)} on node {self.index}"
                    self.emit("exited", text, rank=rank, code=code)
                    self.report(fault("exit", text, self.index, rank=rank, code=code, echo=echo))
                elif not code or message.get("signalled"):
                    link.close()
            elif op == "closed":
                return
            elif op == "stacks" and self.link:
                self.askers.append(link)
                self.link.send("ask")
            else:
                if op == "stop":
                    self.on_stop()
                link.send("answer", stacks={})

        def on_child_exit(self, code: int) -> None:
            if self.phase == "preparing":
                self.services, self.child = self.child.pid if self.child else None, None  # they serve every attempt
                if code or not os.path.exists(f"{DIR}/env"):
                    self.pumps[0].join(2)
                    self.report(fault("setup", f"set-up {ending(code)} on {title(self.index)}", self.index, code=code))
                else:
                    self.phase, self.since = "ready", now()
            elif self.phase == "running" and code:
                text = f"the launcher {ending(code)}" + f" on node {self.index}" * (self.index != LAUNCHER)
                self.report(fault("launcher", text, self.index, code=code, echo=True))
            self.done = self.phase == "running" and not code
            if self.link:
                self.link.send("state", **self.state())

        def reap(self) -> None:
            """As a container's first process, this one also inherits every orphan."""
            with contextlib.suppress(ChildProcessError):
                for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                    if self.child and pid == self.child.pid:
                        code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                        self.child.returncode = code
                        self.on_child_exit(code)

        def inspect(self) -> None:
            """Look for a slow path that the job forbids, and for ranks that a signal has stopped."""
            seen = self.output
            if self.config.get("fast") and seen.sockets:
                self.report(fault("fallback", f"NCCL fell back to sockets on node {self.index}", self.index))
            elif self.config.get("gpudirect") and not seen.gpudirect and now() - (seen.channels_since or now()) > 10:
                text = f"NCCL copies through host memory on node {self.index}: no channel uses GPUDirect"
                self.report(fault("fallback", text, self.index))
            groups = {link.peer.get("group"): link.peer["rank"] for link in self.ranks}
            stats = (stat.rpartition(b")")[2].split() for _, stat in processes("stat"))
            stopped = [groups[int(stat[2])] for stat in stats if stat[:1] == [b"T"] and int(stat[2]) in groups]
            self.stopped_since = (self.stopped_since or now()) if stopped else None
            if self.stopped_since and now() - self.stopped_since > FROZEN_AFTER:
                text = f"rank {min(stopped)} on node {self.index} has been stopped for {FROZEN_AFTER:g} s"
                self.report(fault("frozen", text, self.index, rank=min(stopped)))

        def dump_stacks(self) -> dict[str, str]:
            """Where a rank's own script starts torchrun, the processes under that are the ranks."""
            files = {}
            for name in sorted(name for name in os.listdir(f"{DIR}/site") if name.startswith("stacks.")):
                _, elastic, rank, pid = name.split(".")
                with contextlib.suppress(OSError):
                    os.truncate(f"{DIR}/site/{name}", 0)
                    os.kill(int(pid), signal.SIGURG)
                    files[elastic, rank] = f"{DIR}/site/{name}"
            time.sleep(0.5 * bool(files))
            stacks = {}
            for (elastic, rank), path in files.items():
                with open(path, errors="replace") as stream:
                    text = stream.read()[-20000:]  # the main thread comes last
                if text and elastic == max(files)[0]:
                    stacks[rank] = text
            return stacks

        # Halting

        def halt(self, cause: Message | None, final: bool) -> None:
            if self.final:
                return
            if final or self.cause is None:
                self.cause = cause and {key: value for key, value in cause.items() if key != "echo"}
            self.final = final
            if self.phase == "running" and cause:
                self.attempt += 1
                self.output.muted = cause["reason"] != "launcher"
                self.used += cause["reason"] != "terminated"
                if cause["reason"] == "stall" and self.ranks:
                    self.emit("stacks", f"recorded the stacks of node {self.index}", stacks=self.dump_stacks())
                for link in self.ranks:
                    for number in (signal.SIGTERM, signal.SIGCONT) if "group" in link.peer else ():
                        kill_group(link.peer["group"], number)
            if self.phase == "running" or (self.phase != "halting" and (final or self.leaving)):
                self.phase, self.since = "halting", now()

        def join_pumps(self, seconds: float) -> None:
            deadline = now() + seconds
            for index, pump in enumerate(self.pumps):  # the first is set-up's, which background programs may hold open
                pump.join(max(0, deadline - now()) if index else 0.05)

        def finish_halting(self) -> None:
            groups = [link.peer["group"] for link in self.ranks if "group" in link.peer]
            grace = GRACE.get("" if self.abandoned else self.cause["reason"], 3) if self.cause else 0
            if any(kill_group(group, 0) for group in groups) and now() - self.since < grace:
                return
            for group in groups + ([self.child.pid] if self.child else []):
                kill_group(group, signal.SIGKILL)
            sweep(b"RANKUP_ATTEMPT=")
            if self.services and self.stopped_since:
                kill_group(self.services, signal.SIGCONT)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{DIR}/attempt")
            self.join_pumps(1)
            while self.ranks:
                self.ranks.pop().close()
            self.child, self.done, self.since, self.stopped_since = None, False, now(), None
            self.phase = "finished" if self.final or self.leaving else "ready"
            if self.phase == "ready" and self.cause:
                self.emit("restarting", **{**self.cause, "message": f"restarting: {self.cause['message']}"})

        def may_exit(self) -> bool:
            if self.lead:
                return self.lead.may_exit()
            unheard = not self.reached and self.cause is not None and self.cause["reason"] == "setup"
            return not unheard or now() - self.since > LINGER

        def conclude(self) -> int:
            """Codes 137 and 143 ask Kubernetes for a new pod, so a final failure never uses them."""
            self.join_pumps(10)
            cause = self.cause or {"message": "every rank exited with code 0"}
            state = "succeeded" if not self.cause else "stopped" if cause["reason"] == "stopped" else "failed"
            text = self.emit("finished", **cause, state=state) if self.final else self.emit("restarting", **cause)
            if self.bind_host:  # no container ends with this process
                sweep(b"")
            else:
                with contextlib.suppress(OSError), open("/dev/termination-log", "r+") as log:
                    log.write(text)
            self.output.drain()
            code = cause.get("code")
            return 143 if self.leaving else 0 if not self.cause else 1 if code in (None, 0, 137, 143) else int(code or 1)

        def open(self) -> None:
            os.makedirs(f"{DIR}/site", exist_ok=True)
            with open(f"{DIR}/site/sitecustomize.py", "w") as stream:
                stream.write(SITECUSTOMIZE)
            for name in ("socket", "env", "attempt"):  # left by an earlier container of this pod
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{DIR}/{name}")
            local = socket.socket(socket.AF_UNIX)
            local.bind(f"{DIR}/socket")
            self.listen(local, self.on_local)
            handlers = {
                signal.SIGTERM: self.on_sigterm,
                signal.SIGINT: self.on_stop,
                signal.SIGHUP: self.on_abandoned,
            }
            for number, handler in handlers.items():
                signal.signal(number, lambda *_, handler=handler: self.calls.put(handler))
            os.environ["RANKUP_PYTHON"] = sys.executable
            self.run_script("prepare")
            if self.index == self.lead_index:
                with contextlib.suppress(ValueError, OSError):  # one connection per node
                    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
                self.lead = Lead(self)
            elif not self.bind_host:
                spawn(self.hear_knocks, bind(socket.SOCK_DGRAM, "", self.port))
            spawn(self.seek)

        def supervise(self) -> int:
            try:
                self.open()
            except OSError as error:
                self.cause, self.final = (
                    fault("setup", f"{title(self.index)} cannot start: {error}", self.index),
                    True,
                )
                return self.conclude()
            parent, beats = os.getppid(), 0
            while self.phase != "finished" or not self.may_exit():
                for key, _ in self.selector.select(0.05):
                    if key.fd in self.selector.get_map():
                        key.data()
                while not self.calls.empty():
                    self.calls.get()()
                self.reap()
                beat, beats = int(now()) != beats, int(now())
                if self.bind_host and os.getppid() != parent:
                    self.on_abandoned()
                self.tick(beat, inspect=beat and beats % 3 == 0)
            return self.conclude()

        def tick(self, beat: bool, inspect: bool) -> None:
            phase = self.phase
            if phase == "halting":
                self.finish_halting()
            elif phase == "running" and inspect:
                self.inspect()
            if self.link and (beat or self.phase != phase):
                self.link.send("state", **self.state())
            if self.link and now() - self.link.heard > FROZEN_AFTER and not select.select([self.link.sock], [], [], 0)[0]:
                self.lose_lead("frozen", f"has not answered for {FROZEN_AFTER:g} s")
            elif not self.link and now() - self.since > self.config["start_timeout"]:
                text = (
                    f"{title(self.lead_index)} was not found within the start_timeout of {self.config['start_timeout']:g} s"
                )
                self.halt(fault("start-timeout", text, self.lead_index), True)
            if self.lead:
                self.lead.tick(beat)


    def connect() -> socket.socket:
        sock = socket.socket(socket.AF_UNIX)
        sock.connect(f"{DIR}/socket")
        return sock


    def tell(sock: socket.socket, op: str, **fields: Any) -> None:
        sock.sendall(json.dumps({"op": op, **fields}).encode() + b"\n")


    def run_rank(command: list[str]) -> int:
        """Stand between the launcher and a rank, so that its output and its exit are known by rank.

        A failure is hidden from the launcher, which would kill the other ranks at once and blame one of them.
        """
        sock, fifo = connect(), f"{DIR}/output.{os.getpid()}"
        os.mkfifo(fifo)
        rank = int(os.environ.get("RANK") or os.environ["NODE_RANK"])
        tell(sock, "rank", rank=rank, fifo=fifo, attempt=int(os.environ["RANKUP_ATTEMPT"]))
        if b'"go"' not in sock.recv(256):
            return 1
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [f"{DIR}/site", os.environ.get("PYTHONPATH")]))
        with open(fifo, "wb") as sink:
            os.unlink(fifo)
            # The shell reports a missing program, with code 127. MPICH's ranks need the descriptors they inherit.
            child = subprocess.Popen(
                ["sh", "-c", 'exec "$@"', "rankup", *command],
                stdout=sink,
                stderr=sink,
                start_new_session=True,
                close_fds=False,
            )
        signalled = []

        def forward(number: int, _: object) -> None:
            if number in (signal.SIGTERM, signal.SIGINT):
                signalled.append(number)
            kill_group(child.pid, number)

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, forward)

        def outlive_no_supervisor() -> None:
            with contextlib.suppress(OSError):
                sock.recv(1)
            if child.returncode is None:
                kill_group(child.pid, signal.SIGKILL)

        tell(sock, "group", group=child.pid)
        released = spawn(outlive_no_supervisor)
        code = 128 - child.wait() if child.wait() < 0 else child.wait()
        with contextlib.suppress(OSError):
            tell(sock, "exit", code=code, signalled=bool(signalled))
        released.join()
        return code


    def wake(sock: socket.socket) -> None:
        """Continue a supervisor that a signal has stopped, so that it restarts its stopped ranks in place.

        A failed probe is far slower: where no container is left, the kubelet waits out the whole pod's grace period.
        """
        pid = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        if pid:
            os.kill(pid, signal.SIGCONT)


    def ask(op: str) -> int:
        try:
            sock = connect()
            if op == "alive":
                wake(sock)
            tell(sock, op)
            answer = json.loads(sock.makefile("rb").readline())
        except (OSError, ValueError):
            return int(op != "alive")  # not started yet, or ending: only a hang should fail the probe
        if op == "stacks":
            sys.stdout.write(json.dumps(answer["stacks"]) + "\n")
        return 0


    if __name__ == "__main__":
        if sys.argv[1:2] == ["rank"]:
            sys.exit(run_rank(sys.argv[2:]))
        sys.exit(ask(sys.argv[1]) if sys.argv[1:] else Node().supervise())
---
apiVersion: v1
kind: Service
metadata:
  name: old
  labels: {app.kubernetes.io/managed-by: rankup, rankup.dev/run: old, rankup.dev/name: old, rankup.dev/format: "1"}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {rankup.dev/run: old}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: old
  labels: {app.kubernetes.io/managed-by: rankup, rankup.dev/run: old, rankup.dev/name: old, rankup.dev/format: "1"}
  annotations:
    rankup.dev/run-record: '{"name":"old","nodes":2,"launcher":"none","retries":1,"metrics":{"loss":"loss (\\S+)"},"results":"/out"}'
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimitPerIndex: 1
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
    - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
    - {action: Ignore, onExitCodes: {containerName: main, operator: In, values: [143]}}
    - {action: FailIndex, onExitCodes: {containerName: main, operator: NotIn, values: [137]}}
  template:
    metadata:
      labels: {app.kubernetes.io/managed-by: rankup, rankup.dev/run: old, rankup.dev/name: old, rankup.dev/format: "1"}
    spec:
      restartPolicy: Never
      subdomain: old
      terminationGracePeriodSeconds: 120
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
          - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {rankup.dev/run: old}}}
      containers:
      - name: main
        image: example.com/train:1
        command: [sh, /rankup/node.sh]
        env:
        - {name: MASTER_ADDR, value: old-0.old}
        - {name: RANKUP_PEERS, value: old-%d.old}
        - {name: NNODES, value: "2"}
        - {name: NPROC_PER_NODE, value: "1"}
        - {name: GPUS_PER_NODE, value: "1"}
        - {name: MASTER_PORT, value: "29500"}
        - {name: RANKUP_RUN_ID, value: old}
        - {name: PYTHONUNBUFFERED, value: "1"}
        livenessProbe:
          exec: {command: [sh, /rankup/node.sh, alive]}
          periodSeconds: 5
          timeoutSeconds: 20
          failureThreshold: 2
          terminationGracePeriodSeconds: 1
        volumeMounts:
        - {name: shm, mountPath: /dev/shm}
        - {name: out-0, mountPath: /out}
        - {name: rankup, mountPath: /rankup}
        - {name: rankup-scratch, mountPath: /run/rankup}
      volumes:
      - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
      - {name: out-0, persistentVolumeClaim: {claimName: data}}
      - {name: rankup, configMap: {name: old}}
      - {name: rankup-scratch, emptyDir: {}}

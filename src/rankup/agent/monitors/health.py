"""The built-in checks of `health_check`. They only read, and what cannot be read is said to be unchecked."""

from __future__ import annotations

import glob
import os
import time

from rankup.agent import gpus
from rankup.agent.protocol.settings import Health
from rankup.agent.protocol.vitals import Ailment

PORTS = "/sys/class/infiniband"

_SECOND_LOOK_SECONDS = 2  # a slowdown shows briefly whenever the clocks change
_ECC = "ecc.errors.uncorrected.volatile.total"
_SLOWDOWNS = ("hw_slowdown", "hw_thermal_slowdown", "hw_power_brake_slowdown")
_SLOWDOWN_PREFIXES = ("clocks_throttle_reasons", "clocks_event_reasons")  # drivers differ


class Hardware:
    """One node's. It remembers its first look, since errors and idle ports from before the run are not news."""

    def __init__(self, expected: Health, ports: str = PORTS) -> None:
        self._expected, self._ports = expected, ports
        self._first_errors: dict[str, int] = {}
        self._active_ports: set[str] = set()
        self.unchecked: set[str] = set()

    def ailment(self) -> Ailment | None:
        """What is wrong at two looks in a row. It blocks for some seconds."""
        if self._look() is None:
            return None
        time.sleep(_SECOND_LOOK_SECONDS)
        return self._look()

    def _look(self) -> Ailment | None:
        return self._of_gpus() or self._of_ports()

    def _of_gpus(self) -> Ailment | None:
        expected = self._expected.gpus
        if not expected:
            return None
        if not gpus.has_tool():
            self.unchecked.add("the GPUs, since there is no nvidia-smi")
            return None
        rows = self._gpu_rows()
        if len(rows) < expected:
            return Ailment(f"nvidia-smi shows {len(rows)} of its {expected} GPUs")
        for index, uuid, errors, *slowdowns in rows:
            if errors.isdecimal() and (new := int(errors) - self._first_errors.setdefault(uuid, int(errors))) > 0:
                return Ailment(f"GPU {index} has new uncorrected ECC errors ({new})", is_hardware=True)
            if "Active" in slowdowns:
                return Ailment(f"GPU {index} is in a hardware slowdown", is_hardware=True)
        failed = gpus.with_failed_remaps()
        for index, uuid, *_ in rows:
            if uuid in failed:
                return Ailment(f"GPU {index} has failed to remap a row of its memory", is_hardware=True)
        return None

    def _gpu_rows(self) -> list[list[str]]:
        """One field that the driver does not know spoils a whole query."""
        for prefix in _SLOWDOWN_PREFIXES:
            if rows := gpus.own(_ECC, *(f"{prefix}.{name}" for name in _SLOWDOWNS)):
                return rows
        rows = [[*row, ""] for row in gpus.own()]
        if rows:
            self.unchecked.add("ECC errors and slowdowns, which this nvidia-smi does not give")
        return rows

    def _of_ports(self) -> Ailment | None:
        expected = self._expected.ports
        if not expected:
            return None
        states = _port_states(self._ports)
        if not states:
            self.unchecked.add(f"the fabric's ports, since {self._ports} shows none")
            return None
        active = {port for port, state in states.items() if state == "ACTIVE"}
        self._active_ports |= active
        if fallen := sorted(self._active_ports - active):
            return Ailment(f"the port {fallen[0]} was active, and is {states.get(fallen[0], 'gone')}", is_hardware=True)
        if len(active) < expected:
            return Ailment(f"{len(active)} of its fabric's ports are active, and the job needs {expected}")
        return None


def _port_states(folder: str) -> dict[str, str]:
    """Such as `{"mlx5_0:1": "ACTIVE"}`, from files that read `4: ACTIVE`."""
    states = {}
    for path in glob.glob(os.path.join(folder, "*", "ports", "*", "state")):
        device, _, number, _ = path.split(os.sep)[-4:]
        with open(path) as stream:
            states[f"{device}:{number}"] = stream.read().partition(":")[2].strip()
    return states

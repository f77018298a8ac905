"""The model-labelled failure reports: as they are, with their pods reordered, and buried in healthy output."""

import csv
import random
import re

import pytest

from rankup.tools.diagnose.analysis import diagnose_logs

POD = re.compile(rb"\[pod/[^\]]*\] |[a-z][\w-]+-\d+: |")


@pytest.fixture(scope="module")
def samples(shared):
    with (shared / "failures" / "INDEX.tsv").open() as index:
        rows = list(csv.DictReader(index, delimiter="\t"))
    return [(row, (shared / "failures" / row["file"]).read_bytes().splitlines(keepends=True)) for row in rows]


def steps(size, prefix=b""):
    line = prefix + b"step %d | loss 2.%04d | grad_norm 0.71 | 1.90 s/step\n"
    return b"".join(line % (n, n % 9973) for n in range(size // len(line)))


def reordered(lines, seed):
    pods = {}
    for line in lines:
        pods.setdefault(POD.match(line)[0], []).append(line)
    order = list(pods.values())[::-1] if seed == 0 else random.Random(seed).sample(list(pods.values()), len(pods))
    return [line for pod in order for line in pod]


def misses(samples, change):
    wrong = []
    for row, lines in samples:
        found = diagnose_logs([("log", change(lines))])
        if (found.cause or "healthy") != row["cause"] or row["first_rank"] not in ("-", str(found.first_rank)):
            wrong.append((row["file"], row["cause"], row["first_rank"], found.cause, found.first_rank))
    return wrong


def test_as_they_are(samples):
    assert misses(samples, lambda lines: lines) == []


@pytest.mark.parametrize("seed", range(3))
def test_with_the_pods_reordered(samples, seed):
    assert misses(samples, lambda lines: reordered(lines, seed)) == []


@pytest.mark.parametrize("size", [1 << 20, pytest.param(50_000_000, marks=pytest.mark.slow)])
def test_between_two_masses_of_healthy_output(samples, size):
    healthy = b"".join(line for row, lines in samples if row["cause"] == "healthy" for line in lines)
    filler = (healthy + steps(50_000)) * (size // (len(healthy) + 50_000))
    wrong = misses(samples, lambda lines: [filler, *lines, filler])
    assert not wrong, str(wrong)


@pytest.mark.parametrize("same_pod", [False, True])
def test_with_steps_between_all_their_lines(samples, same_pod):
    def spread(lines):
        filler = steps(3000, POD.match(lines[0])[0] if same_pod else b"")
        return [part for line in lines for part in (filler, line)] + [filler]

    wrong = misses(samples, spread)
    assert len(wrong) <= len(samples) * 0.05, wrong
    assert [miss for miss in wrong if miss[1] == "healthy"] == []

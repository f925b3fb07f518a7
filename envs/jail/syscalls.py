"""Builds the jail's seccomp filter.

Unlike RLIMIT_NPROC it binds root too, and it closes the ways to hold memory outside RLIMIT_AS.
"""

import errno
import struct

MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
"""The kernel's id of each machine's calling convention. The pairs of numbers below are in this order."""

Calls = dict[str, tuple[int | None, int | None]]

REFUSED: Calls = {
    "unshare": (272, 97),
    "setns": (308, 268),
    "ptrace": (101, 117),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "syslog": (103, 116),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
}
# Root owns /dev/null, which the jail shares with the machine.
IGNORED: Calls = {"chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452)}

REFUSED_ALONE: Calls = {
    "socket": (41, 198),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "inotify_init": (253, None),
    "inotify_init1": (294, 26),
    "io_setup": (206, 0),
    "prctl": (157, 167),  # It could ask to outlive its parent.
}
# Waiting for a core is not charged, so code may not make itself wait.
IGNORED_ALONE: Calls = {
    "sched_yield": (24, 124),
    "setpriority": (141, 140),
    "sched_setscheduler": (144, 119),
    "sched_setaffinity": (203, 122),
    "sched_setattr": (314, 274),
    "ioprio_set": (251, 30),
}
FATAL_ALONE: Calls = {"fork": (57, None), "vfork": (58, None)}
CLONE, CLONE3, MMAP = (56, 220), 435, (9, 222)
CLONE_THREAD, MAP_SHARED, X32 = 0x10000, 1, 0x40000000

LOAD, IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
NUMBER, CONVENTION, ARGUMENTS = 0, 4, 16
ALLOW, FAIL, KILL = 0x7FFF0000, 0x50000, 0x80000000


def syscall_filter(machine: str, alone: bool) -> bytes:
    """Returns the filter as a classic BPF program.

    A process that must stay `alone` gets no thread, and is killed if it starts another process.
    """
    column = list(MACHINES).index(machine)
    verdicts = [(REFUSED, FAIL | errno.EPERM), (IGNORED, FAIL)]
    if alone:
        verdicts += [(REFUSED_ALONE, FAIL | errno.EPERM), (IGNORED_ALONE, FAIL), (FATAL_ALONE, KILL)]
    program = [_line(LOAD, CONVENTION), _line(IF_EQUAL, MACHINES[machine], yes=1), _line(RETURN, KILL)]
    program += [_line(LOAD, NUMBER), _line(IF_AT_LEAST, X32, no=1), _line(RETURN, KILL)]
    for calls, verdict in verdicts:
        for numbers in calls.values():
            if (number := numbers[column]) is not None:
                program += _always(number, verdict)
    if alone:
        # A filter cannot read the flags of clone3. Told that there is no such call, libc uses clone.
        program += _always(CLONE3, FAIL | errno.ENOSYS)
        program += _by_flag(CLONE[column], 0, CLONE_THREAD, FAIL | errno.EAGAIN, KILL)
        program += _by_flag(MMAP[column], 3, MAP_SHARED, FAIL | errno.EPERM, ALLOW)
    return b"".join([*program, _line(RETURN, ALLOW)])


def _always(number: int, verdict: int) -> list[bytes]:
    return [_line(IF_EQUAL, number, no=1), _line(RETURN, verdict)]


def _by_flag(number: int, argument: int, flag: int, with_flag: int, without: int) -> list[bytes]:
    test = [_line(IF_EQUAL, number, no=4), _line(LOAD, ARGUMENTS + 8 * argument), _line(IF_ANY_BIT, flag, no=1)]
    return [*test, _line(RETURN, with_flag), _line(RETURN, without)]


def _line(operation: int, value: int, yes: int = 0, no: int = 0) -> bytes:
    """Returns one BPF instruction. `yes` and `no` are how many instructions a test skips."""
    return struct.pack("HBBI", operation, yes, no, value)

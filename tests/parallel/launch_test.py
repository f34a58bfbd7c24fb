"""Starts ranks as users do: with --tp, with the scripts in launch/, and inside a simulated Slurm allocation."""

import ipaddress
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import tempfile
import unittest
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from serve_harness import wait_until, write_tiny_model

BINARY = os.environ["RANKWISE_BINARY"]
TIMEOUT = 120
CONTEXT = 1_000_000
INTERACTIVE_STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOBID": "7",
    "SLURM_NODELIST": "other-[1-2]",
    "SLURM_TASKS_PER_NODE": "4(x2)",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_PROCID": "0",
    "SLURM_PTY_PORT": "1",
    "PMI_SIZE": "8",
    "PMIX_RANK": "0",
    "PMIX_NAMESPACE": "slurm.pmix.7.0",
}


def run(command: Sequence[Any], variables: dict[str, str] | None = None, **options: Any) -> subprocess.CompletedProcess:
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "timeout": TIMEOUT}
    if "input" not in options:
        defaults["stdin"] = subprocess.DEVNULL
    return subprocess.run(command, env=os.environ | {"RANKWISE": BINARY} | (variables or {}), **defaults | options)


@contextmanager
def start(
    command: Sequence[Any], variables: dict[str, str] | None = None, **options: Any
) -> Iterator[subprocess.Popen]:
    environment = os.environ | {"RANKWISE": BINARY} | (variables or {})
    defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **defaults | options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_available(descriptor: int) -> bytes:
    if not select.select([descriptor], [], [], TIMEOUT)[0]:
        raise TimeoutError(f"no output within {TIMEOUT} s")
    return os.read(descriptor, 1 << 16)


def get_child_pids(pid: int) -> list[int]:
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def get_socket_addresses(pid: int) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    """Returns the local address of each TCP and UDP socket of the process."""
    links = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            links.add(link.readlink().name)
    addresses = []
    for table in Path("/proc/net").glob("[tu][cd]p*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if f"socket:[{row[9]}]" in links:
                packed = bytes.fromhex(row[1].split(":")[0])  # Little-endian 32-bit words.
                addresses.append(
                    ipaddress.ip_address(b"".join(packed[i : i + 4][::-1] for i in range(0, len(packed), 4)))
                )
    return addresses


class LaunchTestCase(unittest.TestCase):
    def setUp(self) -> None:
        self.directory = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.directory)
        (self.directory / "model").mkdir()
        self.model = write_tiny_model(self.directory / "model", CONTEXT)
        self.flags = [str(self.model), "--device", "cpu", "--dtype", "f32"]
        self.generate = ["generate", *self.flags, "-p", "abc", "-n", "4", "--json"]
        self.generate_endlessly = ["generate", *self.flags, "-p", "a", "-n", "900000", "--ignore-eos"]

    def get_output(self, command: Sequence[Any], variables: dict[str, str] | None = None, **options: Any) -> str:
        result = run(command, variables, **options)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        return result.stdout

    def get_tokens(self, command: Sequence[Any], variables: dict[str, str] | None = None) -> list[int]:
        return json.loads(self.get_output(command, variables))["tokens"]

    def assert_fails(self, result: subprocess.CompletedProcess, message: str) -> None:
        self.assertEqual(result.returncode, 1, result.stderr)
        self.assertIn(message, result.stderr)

    def write_script(self, name: str, text: str) -> Path:
        script = self.directory / name
        script.write_text(text)
        script.chmod(0o755)
        return script


class MpiTest(LaunchTestCase):
    """The behaviour that depends on the version of Open MPI."""

    def test_every_socket_is_on_loopback(self) -> None:
        site_settings = {"OMPI_MCA_btl": "^openib", "PMIX_MCA_ptl_base_remote_connections": "1"}
        for command in (
            [BINARY, *self.generate_endlessly, "--tp", "3"],
            ["launch/local.sh", "3", *self.generate_endlessly],
        ):
            with self.subTest(command[0]), start(command, site_settings) as job:
                self.assertTrue(read_available(job.stdout.fileno()))
                ranks = get_child_pids(job.pid)
                self.assertEqual(len(ranks), 3)
                for pid in [job.pid, *ranks]:
                    addresses = get_socket_addresses(pid)
                    self.assertEqual({address.is_loopback for address in addresses}, {True}, addresses)
                if library := os.environ.get("RANKWISE_EXPECTED_LIBRARY"):
                    self.assertIn(f"/openmpi5/lib/{library}", Path(f"/proc/{ranks[0]}/maps").read_text())

    def test_generate_streams_before_any_line_ends(self) -> None:
        with start([BINARY, *self.generate_endlessly, "--tp", "2"]) as job:
            first_chunk = read_available(job.stdout.fileno())
            self.assertTrue(first_chunk)
            self.assertNotIn(b"\n", first_chunk)

    def test_chat_shows_its_prompt_at_a_terminal(self) -> None:
        controller, terminal = pty.openpty()
        self.addCleanup(os.close, controller)
        self.addCleanup(os.close, terminal)
        with start([BINARY, "chat", *self.flags, "-n", "3", "--tp", "2"], stdin=terminal, stdout=terminal) as job:
            for line in (b"hello\n", b"/exit\n"):
                screen = b""
                while not screen.endswith(b"\n> "):
                    screen += read_available(controller)
                os.write(controller, line)
            self.assertEqual(job.wait(TIMEOUT), 0)

    def test_standard_input_is_consumed_only_by_a_command_that_reads_it(self) -> None:
        expected = self.get_output([BINARY, *self.generate])
        loop = ["bash", "-c", 'while read -r line; do "$@"; done', "bash"]
        for command in ([BINARY, *self.generate, "--tp", "2"], ["launch/local.sh", "2", *self.generate]):
            self.assertEqual(self.get_output([*loop, *command], input="1\n2\n"), 2 * expected)
        from_input = [BINARY, "generate", *self.flags, "--prompts", "/dev/stdin", "-n", "4", "--json", "--tp", "2"]
        self.assertEqual(
            json.loads(self.get_output(from_input, input="abc\n"))["tokens"], json.loads(expected)["tokens"]
        )

    def test_a_killed_rank_is_reported_in_one_line(self) -> None:
        with start([BINARY, *self.generate_endlessly, "--tp", "3"], stderr=subprocess.PIPE) as job:
            read_available(job.stdout.fileno())
            os.kill(get_child_pids(job.pid)[1], signal.SIGKILL)
            errors = job.communicate(timeout=TIMEOUT)[1].decode()
            self.assertEqual(job.returncode, 128 + signal.SIGKILL)
            self.assertRegex(errors, r"\Arankwise: error: rank 1 .* signal 9 .*\n\Z")

    def test_shared_memory_is_removed_even_if_the_launcher_is_killed(self) -> None:
        for signal_number in (signal.SIGTERM, signal.SIGKILL):
            with start([BINARY, *self.generate_endlessly, "--tp", "2"]) as job:
                read_available(job.stdout.fileno())
                mappings = Path(f"/proc/{get_child_pids(job.pid)[0]}/maps").read_text().splitlines()
                directories = {Path(line.split()[5]).parent for line in mappings if "_segment." in line}
                self.assertEqual(len(directories), 1)
                job.send_signal(signal_number)
                self.assertEqual(job.wait(TIMEOUT), -signal_number)
                wait_until(lambda directories=directories: not any(map(Path.exists, directories)))

    def test_tp_stays_on_this_host_in_an_interactive_slurm_step(self) -> None:
        expected = self.get_tokens([BINARY, *self.generate])
        self.assertEqual(self.get_tokens([BINARY, *self.generate, "--tp", "3"], INTERACTIVE_STEP), expected)

    def test_hostfiles_may_have_a_byte_order_mark_crlf_and_a_final_comment(self) -> None:
        hostfile = self.directory / "hosts,1"
        hostfile.write_bytes(b"\xef\xbb\xbf# GPUs\r\nlocalhost slots=2 # two\r\n\r\n# the end")
        arguments = [":", "", "a b", '"quoted"', "$HOME", "[1,2]", "--", "-np", "--mca", "x", "y"]
        wrapper = self.write_script("wrapper", '#!/bin/sh\necho "$(printf "<%s>" "$OMPI_COMM_WORLD_SIZE" "$@")"\n')
        variables = {"TMPDIR": str(self.directory)}
        for command in (arguments, arguments[1:]):
            output = self.get_output([BINARY, "launch", "--hostfile", hostfile, "--", wrapper, *command], variables)
            self.assertEqual(output.splitlines(), 2 * ["".join(f"<{argument}>" for argument in ["2", *command])])
        tokens = self.get_tokens(["launch/hostfile.sh", hostfile, *self.generate], {"TMPDIR": str(self.directory)})
        self.assertEqual(tokens, self.get_tokens([BINARY, *self.generate]))


class LauncherTest(LaunchTestCase):
    def test_a_failed_write_of_the_results_fails_the_job(self) -> None:
        for arguments in (self.generate, ["--version"]):
            with Path("/dev/full").open("w") as full_device:
                self.assert_fails(run(["launch/local.sh", "2", *arguments], stdout=full_device), "No space left")

    def test_launch_passes_arguments_unchanged_and_returns_the_exit_status(self) -> None:
        launch = [BINARY, "launch", "--ranks", "1", "--"]
        self.assertEqual(self.get_output([*launch, "printf", "<%s>", "--", "[a,b]", "", ":"]), "<--><[a,b]><><:>")
        result = run([*launch, "sh", "-c", "exit 7"])
        self.assertEqual(result.returncode, 7)
        self.assertRegex(result.stderr, "rank 0 .* exited with status 7")
        self.assert_fails(run([*launch, self.directory / "absent"]), "No such file")
        for arguments in (["--ranks", "2"], ["--", "true"]):
            self.assertEqual(run([BINARY, "launch", *arguments]).returncode, 2)

    def test_a_hostfile_without_hosts_is_rejected(self) -> None:
        hostfile = self.directory / "hosts"
        hostfile.write_text("# gpu-1 slots=8\n")
        self.assert_fails(run(["launch/hostfile.sh", hostfile, "--version"]), "lists no hosts")


class SlurmTest(LaunchTestCase):
    def test_commands_typed_into_an_interactive_step_run_alone(self) -> None:
        version = self.get_output([BINARY, "--version"])
        # The shell is the task. A command substitution stays in its process group.
        script = f'export SLURM_TASK_PID=$$\n"{BINARY}" --version\necho "$("{BINARY}" --version)"\n'
        self.assertEqual(self.get_output(["bash"], INTERACTIVE_STEP, input=script, start_new_session=True), 2 * version)

    def test_tasks_that_inherit_the_variables_of_an_interactive_step_are_ranks(self) -> None:
        variables = {"SLURM_PTY_PORT": "1", "SLURM_STEP_NUM_TASKS": "8", "TMPDIR": str(self.directory)}
        for script in ('SLURM_TASK_PID=$$ exec "$@"', 'SLURM_TASK_PID=$$ "$@"; exit', 'SLURM_PROCID=1 "$@"'):
            result = run(["bash", "-c", script, "bash", BINARY, *self.generate], variables, start_new_session=True)
            self.assert_fails(result, "the launcher started 8 tasks, but MPI sees 1")

    def submit(self, plugins: str, **variables: str) -> subprocess.CompletedProcess:
        script = f'#!/bin/sh\n[ "$1" = --mpi=list ] && echo {plugins} || echo "${{0##*/}}" "$@"\n'
        for name in ("srun", "mpirun"):
            self.write_script(name, script)
        variables |= {"SLURM_JOB_ID": "7", "PATH": f"{self.directory}:{os.environ['PATH']}"}
        return run(["launch/slurm.sbatch", "--version"], variables)

    def test_sbatch_uses_srun_if_it_has_pmix_and_mpirun_otherwise(self) -> None:
        self.assertEqual(
            self.submit("none pmix", SLURM_CPUS_PER_TASK="4", SLURM_TRES_PER_TASK="cpu=4").stdout,
            f"srun --mpi=pmix --cpus-per-task=4 --export=ALL --kill-on-bad-exit --cpu-bind=none {BINARY} --version\n",
        )
        self.assertEqual(self.submit("none").stdout, f"mpirun --allow-run-as-root --bind-to none {BINARY} --version\n")

    def test_gpus_per_task_is_rejected(self) -> None:
        self.assert_fails(self.submit("pmix", SLURM_GPUS_PER_TASK="1"), "--gpus-per-node")
        for resources in ("gres:gpu:1", "cpu=4,gres/gpu:h100=1"):
            self.assert_fails(self.submit("pmix", SLURM_TRES_PER_TASK=resources), "--gpus-per-node")


class ResourceTest(LaunchTestCase):
    """Each command has a mount namespace of its own, so the host's file systems are unchanged."""

    def run_with_mounts(self, setup: str, command: Sequence[Any]) -> subprocess.CompletedProcess:
        temporary_directory = self.directory / "tmp"
        temporary_directory.mkdir(exist_ok=True)
        fill = 'fill() { mount -t tmpfs -o size=4k tmpfs "$1"; head -c 4096 /dev/zero >"$1/data"; }'
        shell = ["bash", "-ec", f'{fill}; {setup}; exec "$@"', "bash"]
        return run(["unshare", "--map-root-user", "--mount", *shell, *command], {"TMPDIR": str(temporary_directory)})

    def test_tp_uses_whichever_of_dev_shm_and_tmpdir_has_space(self) -> None:
        expected = self.get_output([BINARY, *self.generate])
        command = [BINARY, *self.generate, "--tp", "2"]
        result = self.run_with_mounts('fill "$TMPDIR"', command)
        self.assertEqual((result.returncode, result.stdout, result.stderr), (0, expected, ""))
        result = self.run_with_mounts("fill /dev/shm", command)
        self.assertEqual((result.returncode, result.stdout), (0, expected))
        self.assertIn("/dev/shm is full", result.stderr)
        result = self.run_with_mounts('fill /dev/shm; fill "$TMPDIR"', command)
        self.assert_fails(result, "/dev/shm is full")
        self.assert_fails(result, f"{self.directory}/tmp is full")

    def test_a_full_file_system_is_named_under_mpirun(self) -> None:
        hostfile = self.directory / "hosts"
        hostfile.write_text("localhost slots=2\n")
        command = ["launch/hostfile.sh", hostfile, *self.generate]
        self.assert_fails(self.run_with_mounts("fill /dev/shm", command), "/dev/shm is full")
        self.assert_fails(self.run_with_mounts('fill "$TMPDIR"', command), f"{self.directory}/tmp is full")

    def test_the_thread_count_respects_a_cpu_quota(self) -> None:
        # A tmpfs hides each cgroup hierarchy, and holds a quota of one CPU in the formats of v1 and v2.
        setup = """for root in $(findmnt -rno TARGET -t cgroup,cgroup2); do
            mount -t tmpfs tmpfs "$root"
            echo 50000 50000 | tee "$root"/{cpu.max,cpu.cfs_quota_us,cpu.cfs_period_us} >/dev/null
        done"""
        self.assertIn("with 1 thread(s)", self.run_with_mounts(setup, [BINARY, *self.generate, "--verbose"]).stderr)


if __name__ == "__main__":
    unittest.main()

"""Private PostgreSQL, PgBouncer and Temporal servers on loopback, for the fleet tests and the benchmark."""

import atexit
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
START_SECONDS = 90


def find_program(name, *folders):
    path = os.pathsep.join([os.environ.get("PATH", ""), *map(str, folders)])
    if found := shutil.which(name, path=path):
        return Path(found).resolve()
    raise RuntimeError(f"{name} is not installed. Run scripts/install-fleet")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """A child process with a temporary folder. Use it in a `with`."""

    stop_signal = signal.SIGINT

    def __init__(self):
        self.port = free_port()
        self.user = {}

    def __enter__(self):
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="quoral-server-")))
            self.log = self.folder / "log"
            self.set_up()
            self.start()
            self._clean_up = stack.pop_all()
        return self

    def __exit__(self, *_):
        with self._clean_up:
            self.stop()

    def set_up(self):
        pass

    def run(self, *command):
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, **self.user)

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command(), cwd=self.folder, stdout=log, stderr=log, **self.user)
        give_up_at = time.monotonic() + START_SECONDS
        while self.run(*self.health_check()).returncode:
            if self.process.poll() is not None or time.monotonic() > give_up_at:
                self.stop()
                raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log.read_text()}")
            time.sleep(0.1)

    def stop(self, how=None):
        self.process.send_signal(how or self.stop_signal)
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class Postgres(Server):
    """Default settings, fsync included. `stop(signal.SIGQUIT)` is a crash."""

    def set_up(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name))
        self.programs = find_program("initdb", *debian).parent
        self.password = secrets.token_hex(12)
        self.address = f"postgresql://tester:{self.password}@127.0.0.1:{self.port}/postgres"
        (self.folder / "password").write_text(self.password)
        if os.geteuid() == 0:  # The server refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self.user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self.folder, self.folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        options = "-D data -U tester --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        if (made := self.run(self.programs / "initdb", *options.split())).returncode:
            raise RuntimeError(f"initdb failed:\n{made.stderr}")

    def command(self):
        return [self.programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]

    def health_check(self):
        return [self.programs / "pg_isready", "-h", "127.0.0.1", "-p", str(self.port), "-U", "tester", "-d", "postgres"]

    @contextmanager
    def away(self, *, is_silent):
        """An outage. A silent server is frozen, so its connections stay open and nothing answers."""
        if not is_silent:
            self.stop()
            try:
                yield
            finally:
                self.start()
            return
        query = "SELECT pid FROM pg_stat_activity WHERE application_name = 'quoral'"
        pids = [
            self.process.pid,
            *map(int, self.run(self.programs / "psql", "-Atc", query, self.address).stdout.split()),
        ]
        with ExitStack() as frozen:
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGSTOP)
                    frozen.callback(os.kill, pid, signal.SIGCONT)
            yield

    def fresh_address(self):
        """The address of a store that nothing has used."""
        return f"{self.address}?schema=store_{secrets.token_hex(6)}"


class PgBouncer(Server):
    """In front of the shared PostgreSQL. Each of its databases is named for its pool mode."""

    stop_signal = signal.SIGTERM

    def set_up(self):
        self.program = find_program("pgbouncer", "/usr/sbin")
        self.postgres = shared(Postgres)
        self.user = self.postgres.user
        target = f"host=127.0.0.1 port={self.postgres.port} dbname=postgres"
        databases = [f"{mode} = {target} pool_mode={mode}" for mode in ("session", "transaction", "statement")]
        settings = ["listen_addr = 127.0.0.1", f"listen_port = {self.port}", "unix_socket_dir ="]
        settings += ["auth_type = scram-sha-256", "auth_file = users"]
        (self.folder / "pgbouncer.ini").write_text("\n".join(["[databases]", *databases, "[pgbouncer]", *settings, ""]))
        (self.folder / "users").write_text(f'"tester" "{self.postgres.password}"\n')
        if self.user:
            for path in (self.folder, *self.folder.iterdir()):
                os.chown(path, self.user["user"], self.user["group"])

    def command(self):
        return [self.program, "pgbouncer.ini"]

    def health_check(self):
        return [self.postgres.programs / "pg_isready", "-h", "127.0.0.1", "-p", str(self.port), "-d", "session"]

    def fresh_address(self, mode):
        return self.postgres.fresh_address().replace(f":{self.postgres.port}/postgres", f":{self.port}/{mode}")


class Temporal(Server):
    """Keeps its state in memory."""

    def set_up(self):
        self.program = find_program("temporal", ROOT / ".tools" / "temporal" / "bin")
        self.address = f"127.0.0.1:{self.port}"

    def command(self):
        options = f"--ip 127.0.0.1 --port {self.port} --headless --log-level error"
        return [self.program, "server", "start-dev", *options.split()]

    def health_check(self):
        return [self.program, "operator", "namespace", "describe", "-n", "default", "--address", self.address]


@cache
def shared(kind):
    """One server of this kind for the whole process, started on first use."""
    server = kind().__enter__()
    atexit.register(server.__exit__)
    return server

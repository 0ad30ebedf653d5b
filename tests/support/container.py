"""A server in a container, from the images that `scripts/test-containers` builds."""

import json
import os
import subprocess
import uuid

from support.server import Server, free_port, until

ENGINE = os.environ.get("CONTAINER_ENGINE", "docker")
CPU_IMAGE = "localhost/sageserve-test:cpu"
DIRECT_IMAGE = "localhost/sageserve-test:direct"
MODEL_BUILDER_IMAGE = "localhost/sageserve-test:model-builder"
OLD_DLC_IMAGE = "localhost/sageserve-test:old-dlc"
DLC_IMAGE = "localhost/sageserve-test:dlc"
# podman would otherwise keep /tmp, /var/tmp and /run writable.
READ_ONLY = ("--read-only", *(["--read-only-tmpfs=false"] if "podman" in ENGINE else []))
# A user with no name and no home. podman would otherwise make it an account.
STRANGER = ("--user=54321:54321", *(["--passwd=false"] if "podman" in ENGINE else []))


def engine(*arguments, check=True):
    command = [ENGINE, *map(str, arguments)]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0 or not check, result.stdout
    return result.stdout


def open_to_all(folder):
    """pytest's folders are private, and the container may run as any user."""
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder


class Container(Server):
    """Started as SageMaker does it. `base_dir` is mounted read-only as /opt/ml."""

    def __init__(self, base_dir, *flags, image=CPU_IMAGE, port=None, **variables):
        """With a `port`, the container's network and what it publishes are up to `flags`."""
        self.name = f"sageserve-test-{uuid.uuid4().hex[:8]}"
        self.port = port or free_port()
        if port is None:
            flags = (*flags, f"--publish=127.0.0.1:{self.port}:8080")
        engine(
            *(
                "run",
                "--detach",
                "--name",
                self.name,
                "-v",
                f"{open_to_all(base_dir)}:/opt/ml:ro,z",
            ),
            *(f"--env={name}={value}" for name, value in variables.items()),
            *(*flags, image, "serve"),
        )

    def __exit__(self, *_):
        print(self.log[-20_000:])
        engine("kill", self.name, check=False)
        engine("rm", "--force", self.name)

    @property
    def log(self):
        return engine("logs", self.name)

    @property
    def state(self):
        return json.loads(engine("inspect", self.name))[0]["State"]

    def ready(self, seconds=180):
        def answers():
            try:
                return self.get("/ping").status == 200
            except OSError:
                assert self.state["Running"], f"The container ended:\n{self.log}"

        until(answers, seconds, "a healthy ping")
        return self

    def exit_code(self, seconds=120):
        until(lambda: not self.state["Running"], seconds, "the container to end")
        return self.state["ExitCode"]

    def signal(self, name):
        engine("kill", "--signal", name, self.name)

    def stop(self):
        engine("stop", "-t", 30, self.name)
        return self.exit_code()

    def shell(self, script):
        return engine("exec", self.name, "sh", "-c", script)

    def processes(self):
        """The state and the command line of each process, by pid."""
        code = (
            "import json, psutil; print(json.dumps([[p.pid, p.info['status'], p.info['cmdline']] "
            "for p in psutil.process_iter(['status', 'cmdline'])]))"
        )
        listing = json.loads(engine("exec", self.name, "python", "-c", code))
        return {pid: (status, " ".join(words or [])) for pid, status, words in listing}

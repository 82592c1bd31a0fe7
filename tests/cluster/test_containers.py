"""What docker/ ships. Building the image takes minutes, so that runs only when asked for."""

import json
import os
import re
import shlex
import shutil

import pytest
import yaml
from conftest import REPLIQ, ROOT, on_hosts, run, succeeded

DOCKER = ROOT / "docker"


def test_compose_accepts_its_file():
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    config = ["docker-compose", "--file", DOCKER / "compose.yaml", "config"]
    services = yaml.safe_load(succeeded(run(*config, env={"CHECKPOINT": "/models"})))["services"]
    assert [service["hostname"] for service in services.values()] == ["host1", "host2"]
    assert "set CHECKPOINT" in run(*config, env={"CHECKPOINT": ""}).stderr


def test_the_settings_of_the_compose_file_without_ssh_make_a_job(small_model, tmp_path):
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    (token := tmp_path / "token").write_text("a secret\n")
    config = ["docker-compose", "--file", DOCKER / "compose-tcp.yaml", "config"]
    paths = {"CHECKPOINT": str(small_model.parent), "TOKEN_FILE": str(token)}
    services = yaml.safe_load(succeeded(run(*config, env=paths)))["services"]
    # Virtual hosts stand in for the containers, and so for their names and mounts.
    here = {"rank0:": "host1:", "/run/secrets/token": token, "/checkpoint": small_model.parent}
    lines = []
    for service in services.values():
        variables = [f"{name}={value}" for name, value in service["environment"].items()]
        lines.append(
            shlex.join(["env", *variables, str(REPLIQ), *service["command"][1:], "--json"])
        )
    script = f"$AGENT host2 {lines[1]} & {lines[0]} && wait $!"
    for inside, outside in here.items():
        script = script.replace(inside, str(outside))
    assert json.loads(succeeded(on_hosts(2, 0, "sh", "-c", script)))["transports"] == ["TCP"]


@pytest.mark.parametrize("file", ["job.yaml", "job-survive.yaml"])
def test_the_parts_of_a_kubernetes_job_agree(file):
    service, job = yaml.safe_load_all((DOCKER / file).read_text())
    name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {each["name"]: each.get("value") for each in container["env"]}
    assert service["spec"]["selector"] == {"job-name": name}
    assert pod["subdomain"] == service["metadata"]["name"]
    for index, address in enumerate(variables["REPLIQ_RENDEZVOUS"].split(",")):
        assert address.startswith(f"{name}-{index}.{pod['subdomain']}:")
    assert int(variables["WORLD_SIZE"]) == job["spec"]["completions"] == job["spec"]["parallelism"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert variables["REPLIQ_TOKEN_FILE"] == mounts["token"] + "/token"
    assert set(mounts) == {volume["name"] for volume in pod["volumes"]}


def test_the_mpijob_agrees_with_the_image():
    spec = yaml.safe_load((DOCKER / "mpijob.yaml").read_text())["spec"]
    sshd = (DOCKER / "sshd_config").read_text()
    pod = spec["mpiReplicaSpecs"]["Worker"]["template"]["spec"]
    (worker,) = pod["containers"]
    assert f"HostKey {spec['sshAuthMountPath']}/id_rsa\n" in sshd
    assert f"Port {worker['readinessProbe']['tcpSocket']['port']}\n" in sshd
    assert f"/usr/local/bin/{worker['command'][0]}\n" in (DOCKER / "Dockerfile").read_text()
    assert spec["slotsPerWorker"] == worker["resources"]["limits"]["nvidia.com/gpu"]
    assert any(name.startswith("rdma/") for name in worker["resources"]["limits"])
    assert "IPC_LOCK" in worker["securityContext"]["capabilities"]["add"]
    assert {mount["name"] for mount in worker["volumeMounts"]} == {
        v["name"] for v in pod["volumes"]
    }


def containers_from(image, count, **arguments):
    if not os.environ.get("BASE_IMAGE"):
        pytest.skip("launch/image-check.sh builds the image and runs it")
    arguments |= {name: os.environ.get(name) for name in ["BASE_IMAGE", "BUILD_IMAGE"]}
    build = ["buildah", "bud", "--isolation", "chroot", "--layers", "--tag", image]
    build += [f"--build-arg={name}={value}" for name, value in arguments.items() if value]
    succeeded(run(*build, "--file", DOCKER / "Dockerfile", ROOT, timeout=1500))
    start = ["buildah", "from", "--pull-never", image]
    names = [succeeded(run(*start)).strip() for _ in range(count)]
    yield names
    run("buildah", "rm", *names)


@pytest.fixture(scope="module")
def containers():
    yield from containers_from("localhost/repliq:cpu", 2)


@pytest.fixture
def with_toolkit():
    yield from containers_from("localhost/repliq:cuda", 1, CUDA="ON")


def inside(container, *command, volumes=()):
    mounts = [word for volume in volumes for word in ["--volume", volume]]
    return ["buildah", "run", "--isolation", "chroot", *mounts, container, "--", *command]


@pytest.mark.timeout(1800)
def test_the_image_has_an_ordinary_user_and_no_key(containers):
    assert succeeded(run(*inside(containers[0], "id", "-u"))) == "10001\n"
    root = succeeded(run("buildah", "mount", containers[0])).strip()
    keys = run("grep", "-rlI", "^-----BEGIN .*PRIVATE KEY", f"{root}/etc", f"{root}/home")
    assert (keys.returncode, keys.stdout) == (1, "")
    assert re.search(r"^repliq:\*:", run("cat", f"{root}/etc/shadow").stdout, re.MULTILINE)


@pytest.mark.timeout(1800)
def test_the_commands_of_the_compose_file_replicate_across_two_containers(
    containers, small_model, tmp_path_factory
):
    services = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
    keys = tmp_path_factory.mktemp("keys")
    os.chown(keys, 10001, 10001)
    small_model.parent.chmod(0o755)
    mounts = [f"{keys}:/home/repliq/.ssh", "/etc/hosts:/etc/hosts:ro"]
    second = inside(containers[1], *services["host2"]["command"], volumes=mounts)
    health = inside(containers[1], *services["host2"]["healthcheck"]["test"][1:], volumes=mounts)
    *shell, command = services["host1"]["command"]
    mounts.append(f"{small_model.parent}:/checkpoint:ro")
    first = inside(containers[0], *shell, command + " --json", volumes=mounts)
    script = f"""$AGENT host2 {shlex.quote(shlex.join(second))} >&2 &
                 until $AGENT host2 {shlex.quote(shlex.join(health))}; do sleep 1; done
                 {shlex.join(first)}"""
    result = on_hosts(2, 0, "sh", "-c", script, env={"ALL_USERS": "1"}, timeout=120)
    report = json.loads(succeeded(result))
    assert (report["nodes"], report["ranks"]) == (2, 4)
    assert report["transports"] == ["MPI", "shared memory"]


@pytest.mark.timeout(1800)
def test_the_doctor_runs_in_the_cuda_image(with_toolkit, simulator):
    doctor = [
        "repliq-run",
        "--ranks-per-node",
        "2",
        "--interface",
        "lo",
        "repliq",
        "doctor",
        "--json",
    ]
    report = json.loads(succeeded(run(*inside(with_toolkit[0], *doctor))))
    assert report["fit"] and report["ranks"][0]["cuda_runtime"] and report["ranks"][0]["nccl"]

    mount = [simulator["LD_LIBRARY_PATH"] + ":/simulator:ro"]
    simulated = ["env", "LD_LIBRARY_PATH=/simulator", "REPLIQ_DEVICES=cuda", *doctor]
    report = json.loads(succeeded(run(*inside(with_toolkit[0], *simulated, volumes=mount))))
    assert {each["name"]: each["transports"] for each in report["transfers"]}["GPU"] == ["NCCL"]

"""Tests the launch scripts, with stub executables on PATH for the tools that they call."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCH_DIRECTORY = Path(__file__).parents[2] / "launch"
TRAIN_OPTIONS = ["--config=latent", "--data", 'Tom\'s "stories"; $(touch injected) & \\ *\n.csv']
TPU_OPTIONS = [
    "--name=t",
    "--zone=z",
    "--type=v5litepod-16",
    "--runtime=r",
    "--spot",
    f"--copy={TRAIN_OPTIONS[-1]}",
]
BUCKET_TRAIN_OPTIONS = [*TRAIN_OPTIONS, "--workdir", "gs://bucket/run"]

# Logs each call, and returns the exit statuses and TPU states in the REPLIES file in order.
STUB_SCRIPT = f"""#!{sys.executable} -S
import json, os, sys, time
call = [os.path.basename(sys.argv[0]), *sys.argv[1:]]
with open(os.environ["CALLS"], "a") as log:
    print(json.dumps([call, os.environ.get("CUDA_VISIBLE_DEVICES")]), file=log)
replies = json.load(open(os.environ["REPLIES"]))
status = 0
if "describe" in call:
    state = replies["states"].pop(0) if replies["states"] else "ERROR"
    print(state)
    status = int(state in ("NOT_FOUND", "ERROR"))
elif "--dry-run" in call:
    status = int("--config=invalid" in call)
elif "train.status" in call[-1]:
    print(replies["worker_statuses"].pop(0))
elif call[0] == "storygen" or "storygen train" in call[-1] or "delete" in call:
    status = replies["statuses"].pop(0) if replies["statuses"] else 0
json.dump(replies, open(os.environ["REPLIES"], "w"))
if status == "hang":
    os.kill(os.getppid(), 15)
    time.sleep(600)
sys.exit(status)
"""


@pytest.fixture
def run_launcher(tmp_path):
    for name in ("storygen", "gcloud", "sbatch", "srun"):
        (tmp_path / name).write_text(STUB_SCRIPT)
        (tmp_path / name).chmod(0o755)
    (tmp_path / TRAIN_OPTIONS[-1]).touch()
    calls_path = tmp_path / "calls"
    replies_path = tmp_path / "replies"
    stub_environment = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "CALLS": calls_path,
        "REPLIES": replies_path,
    }

    def run_with_stubs(*command, expected_status=0, states=(), statuses=(), worker_statuses=()):
        calls_path.write_text("")
        replies_path.write_text(
            json.dumps({"states": states, "statuses": statuses, "worker_statuses": worker_statuses})
        )
        process = subprocess.run(
            command,
            env=os.environ | stub_environment | {"POLL_SECONDS": "0"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert process.returncode == expected_status, process.stderr
        assert not (tmp_path / "injected").exists()
        log_records = [json.loads(line) for line in calls_path.read_text().splitlines()]
        process.calls = [call for call, _ in log_records]
        process.gpus = [gpus for _, gpus in log_records]
        return process

    return run_with_stubs


def format_gcloud_subcommands(process):
    return " ".join(call[4] for call in process.calls if call[0] == "gcloud" and call[4] != "describe")


def test_gpu_launcher_forwards_devices_and_options_unchanged(run_launcher):
    process = run_launcher(LAUNCH_DIRECTORY / "gpu.sh", "0,1", *TRAIN_OPTIONS)
    assert (process.calls, process.gpus) == ([["storygen", "train", *TRAIN_OPTIONS]], ["0,1"])


@pytest.mark.parametrize(("nodes", "expected_extra_options"), [(1, []), (2, ["--distributed"])])
def test_slurm_launcher_preserves_options_through_shell_quoting(run_launcher, nodes, expected_extra_options):
    [sbatch] = run_launcher(
        LAUNCH_DIRECTORY / "slurm.sh", f"--nodes={nodes}", "--time=4:00:00", "--", *TRAIN_OPTIONS
    ).calls
    assert {f"--nodes={nodes}", "--time=4:00:00", "--requeue", "--signal=TERM@120"} < set(sbatch)
    [srun] = run_launcher("sh", "-c", sbatch[-1].removeprefix("--wrap=")).calls
    assert srun[srun.index("storygen") :] == ["storygen", "train", *TRAIN_OPTIONS, *expected_extra_options]


def test_preempted_tpu_is_requeued_and_deleted_on_exit(run_launcher):
    states = ["NOT_FOUND", "WAITING_FOR_RESOURCES", "ERROR", "ACTIVE", "SUSPENDED", "ACTIVE"]
    process = run_launcher(
        LAUNCH_DIRECTORY / "tpu.sh", *TPU_OPTIONS, "--", *BUCKET_TRAIN_OPTIONS, states=states, statuses=[255]
    )
    assert format_gcloud_subcommands(process) == "create scp ssh ssh delete create scp ssh ssh delete"
    assert {"--spot", "--node-id=t", "--zone=z"} < set(process.calls[2])
    assert all("--worker=all" in call for call in process.calls if call[4] in ("scp", "ssh"))
    remote_command = shlex.split(process.calls[-2][-1].removeprefix("--command="))
    assert remote_command[remote_command.index("train") + 1 :] == [*BUCKET_TRAIN_OPTIONS, "--distributed"]


@pytest.mark.parametrize(
    ("states", "statuses", "expected_status", "expected_calls"),
    [
        (["NOT_FOUND", "ACTIVE", "ACTIVE", "ACTIVE"], [1], 1, "create scp ssh ssh ssh delete"),
        (["NOT_FOUND", "ACTIVE", "PROVISIONING"], ["hang", 1], 143, "create scp ssh ssh delete delete"),
        (["NOT_FOUND"], [], 1, "create delete"),
        (["ACTIVE"], [], 2, ""),
        (["ERROR"], [], 1, ""),
    ],
    ids=[
        "training fails",
        "SIGTERM with delete retry",
        "state query fails",
        "TPU already exists",
        "unauthenticated",
    ],
)
def test_tpu_is_deleted_on_failure_only_if_launcher_created_it(
    run_launcher, states, statuses, expected_status, expected_calls
):
    process = run_launcher(
        LAUNCH_DIRECTORY / "tpu.sh",
        *TPU_OPTIONS,
        "--",
        *BUCKET_TRAIN_OPTIONS,
        states=states,
        statuses=statuses,
        worker_statuses=["training-ok\ntraining-failed"],
        expected_status=expected_status,
    )
    assert format_gcloud_subcommands(process) == expected_calls


def test_tpu_launcher_reconnects_after_lost_connection(run_launcher):
    process = run_launcher(
        LAUNCH_DIRECTORY / "tpu.sh",
        *TPU_OPTIONS,
        "--",
        *BUCKET_TRAIN_OPTIONS,
        "--init-from",
        "bundled",
        states=["NOT_FOUND", "ACTIVE", "ACTIVE"],
        statuses=[255],
        worker_statuses=["training-ok"],
    )
    assert format_gcloud_subcommands(process) == "create scp ssh ssh ssh ssh delete"


def test_tpu_is_not_queued_with_invalid_config(run_launcher):
    options = [*BUCKET_TRAIN_OPTIONS, "--config=invalid"]
    process = run_launcher(LAUNCH_DIRECTORY / "tpu.sh", *TPU_OPTIONS, "--", *options, expected_status=1)
    assert process.calls == [["storygen", "train", *options, "--dry-run"]]


@pytest.mark.skipif(sys.platform != "linux", reason="TPU workers run Linux")
def test_tpu_worker_command_survives_hangup_and_runs_once(tmp_path):
    script = (
        "echo started; timeout 20 sh -c 'until [ -e finish ]; do sleep 0.05; done'; echo finished; exit 3"
    )
    command = [LAUNCH_DIRECTORY / "tpu_worker.sh", "sh", "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout.readline() == b"started\n"
        os.killpg(process.pid, signal.SIGHUP)
    (tmp_path / "finish").touch()
    second_process = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert (second_process.returncode, second_process.stdout) == (3, b"started\nfinished\n")


def test_slurm_launcher_passes_cpus_per_task_to_srun(run_launcher):
    [sbatch] = run_launcher(LAUNCH_DIRECTORY / "slurm.sh", "--cpus-per-task=8", "--", *TRAIN_OPTIONS).calls
    [srun] = run_launcher(
        "env", "SLURM_CPUS_PER_TASK=8", "sh", "-c", sbatch[-1].removeprefix("--wrap=")
    ).calls
    assert "--cpus-per-task=8" in sbatch and "--cpus-per-task=8" in srun


def test_sweep_runs_all_combinations_after_a_failure(run_launcher):
    axes = ["seed=0,1", "model.pretrained=a/b,c"]
    process = run_launcher(
        LAUNCH_DIRECTORY / "sweep.sh",
        "runs/",
        *axes,
        "--",
        "storygen",
        *TRAIN_OPTIONS,
        statuses=[1],
        expected_status=1,
    )
    *training_calls, compare_call = process.calls
    assert all(call[1:4] == TRAIN_OPTIONS for call in training_calls) and "1 run(s) failed" in process.stderr
    successful_runs = [call[-1].removeprefix("--workdir=") for call in training_calls[1:]]
    assert compare_call == ["storygen", "compare", *successful_runs, "--output=runs", *TRAIN_OPTIONS[1:]]
    assert [call[4:] for call in training_calls] == [
        [
            f"--config.seed={seed}",
            f"--config.model.pretrained={name}",
            f"--workdir=runs/seed={seed},model.pretrained={name.replace('/', '_')}",
        ]
        for seed in "01"
        for name in ("a/b", "c")
    ]


def test_sweep_compares_with_the_same_program_and_data_options(run_launcher):
    data_options = ["--data", "a.csv", "train", "--test=b.csv", "--column", "title=name"]
    command = ["env", "storygen", "train", "--config", "latent", *data_options, "--judge", "j"]
    process = run_launcher(LAUNCH_DIRECTORY / "sweep.sh", "--dry-run", "runs", "seed=0", "--", *command)
    expected = ["env", "storygen", "compare", "runs/seed=0", "--output=runs", *data_options]
    assert shlex.split(process.stdout.splitlines()[-1]) == expected


def test_sweep_of_queued_jobs_only_prints_the_compare_command(run_launcher):
    command = [LAUNCH_DIRECTORY / "slurm.sh", "--", "--config=latent"]
    process = run_launcher(LAUNCH_DIRECTORY / "sweep.sh", "runs", "seed=0", "--", *command)
    assert [call[0] for call in process.calls] == ["sbatch"]
    assert "run: storygen compare runs/seed=0 --output=runs\n" in process.stderr


@pytest.mark.parametrize(
    ("script", "arguments", "expected_argument"),
    [
        ("gpu.sh", ["2", *TRAIN_OPTIONS], "CUDA_VISIBLE_DEVICES=2"),
        ("slurm.sh", ["--", *TRAIN_OPTIONS], "sbatch"),
        ("tpu.sh", [*TPU_OPTIONS, "--", *BUCKET_TRAIN_OPTIONS], "delete"),
        ("sweep.sh", ["runs", "seed=1", "--", "storygen", *TRAIN_OPTIONS], TRAIN_OPTIONS[-1]),
    ],
)
def test_dry_run_prints_commands_and_missing_arguments_print_usage(
    run_launcher, script, arguments, expected_argument
):
    process = run_launcher(LAUNCH_DIRECTORY / script, "--dry-run", *arguments)
    assert expected_argument in shlex.split(process.stdout) and not process.calls
    assert f"launch/{script} [--dry-run]" in run_launcher(LAUNCH_DIRECTORY / script, expected_status=2).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--workdir=runs/a"], "must be a gs://"),
        ([*BUCKET_TRAIN_OPTIONS, "--test=a.csv"], "a.csv will not exist"),
        ([*BUCKET_TRAIN_OPTIONS, "--triples", "a.csv"], "a.csv will not exist"),
        ([*BUCKET_TRAIN_OPTIONS, "--init-from=/runs/a"], "/runs/a will not exist"),
    ],
)
def test_tpu_is_not_queued_with_local_workdir_or_missing_data_file(run_launcher, options, message):
    process = run_launcher(LAUNCH_DIRECTORY / "tpu.sh", *TPU_OPTIONS, "--", *options, expected_status=2)
    assert message in process.stderr and not process.calls


def test_training_fails_without_cpu_fallback_when_gpu_is_missing(tmp_path):
    command = [sys.executable, "-m", "storygen_jax", "train", "--config=direct:tiny", f"--workdir={tmp_path}"]
    no_gpu_environment = {"JAX_PLATFORMS": "cuda,cpu", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(command, env=os.environ | no_gpu_environment, capture_output=True, text=True)
    assert process.returncode == 1 and "cuda" in process.stderr

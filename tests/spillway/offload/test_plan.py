import json

import jax
import jax.numpy as jnp
import pytest
from jax.tree_util import Partial

from spillway import offload
from tests.support.training import command, envs_of, summary_in, trained
from trainer.ppo.training import Ppo
from trainer.settings.ppo import PpoConfig


def planned(*flags):
    return json.loads(command("plan", *flags, "--json"))


@pytest.mark.parametrize(
    "settings", [{"env": "Breakout-MinAtar"}, {"env": "Pendulum-v1", "num_seeds": 3, "store_final_obs": True}]
)
def test_the_planned_size_is_that_of_a_stored_rollout(dataset, settings):
    ppo, _ = trained(dataset, **settings, num_envs=4, num_steps=8, total_steps=32, epochs=1)
    assert ppo.planned.rollout_bytes == dataset.info()["raw_bytes"]


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "Breakout-MinAtar", "num_seeds": 128},  # a second copy of this rollout would show
        {"env": "Breakout-MinAtar", "num_envs": 2048, "network": "cnn"},
        {"env": "CartPole-v1", "num_envs": 4096, "recurrent": True},
    ],
)
@pytest.mark.slow
def test_the_planned_peak_on_the_device_is_near_what_xla_assigns(settings):
    if jax.default_backend() != "cpu":
        pytest.skip("the benchmarks compare it with a GPU's real peaks")
    config = PpoConfig.of(**settings, total_steps=10**8)
    ppo = Ppo(config, envs_of(config), "device")
    memory = ppo.in_one_jit.lower(jax.eval_shape(ppo.init)).compile().memory_analysis()
    assigned = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    assert ppo.planned.peak_bytes["device"] == pytest.approx(assigned, rel=0.25)


def test_the_storage_follows_the_size_and_nothing_is_allocated():
    sizes = "--env", "Breakout-MinAtar", "--num-envs", 8192, "--device-memory", "8G"
    small, large = planned(*sizes, "--num-steps", 16), planned(*sizes, "--num-steps", 2048)
    assert (small["storage"], large["storage"], large["device_memory"]) == ("device", "store", 8e9)
    assert large["rollout_bytes"] == 128 * small["rollout_bytes"] == 8192 * 2048 * 1622
    assert large["peak_bytes"]["store"] < 8e9 < large["rollout_bytes"] < large["peak_bytes"]["device"]
    assert "You do not need to offload" in command("plan", *sizes, "--num-steps", 16)
    assert f"--storage store --segment-steps {large['segment_steps']}" in command("plan", *sizes, "--num-steps", 2048)
    assert "No storage leaves room" in command("plan", *sizes, "--device-memory", "10MB")


def test_a_users_own_step_function_is_planned_from_shapes():
    def step(params, carry, _):
        return carry, {"obs": jnp.zeros((1024, 10_000)) * params.sum(), "reward": carry}

    params, carry = jax.ShapeDtypeStruct((10_000, 512), "float32"), jax.ShapeDtypeStruct((1024,), "float32")

    def plan(**options):
        return offload.plan(Partial(step, params), carry, length=4096, keep="reward", **options)

    roomy, tight = plan(device_memory=80 * 10**9), plan(device_memory=2 * 10**9)
    assert (roomy.rollout_bytes, roomy.storage, tight.storage, tight.fits) == (2**22 * 40_004, "store", "store", True)
    assert tight.micro_batch_size < roomy.micro_batch_size
    assert 2**20 % tight.micro_batch_size == 4096 % tight.segment_steps == 0
    with_loss = plan(device_memory=80 * 10**9, loss=Partial(lambda params, rows: (rows["obs"] @ params).sum(), params))
    assert with_loss.peak_bytes["device"] > roomy.peak_bytes["device"] + 3 * 4 * 10_000 * 512


def test_a_plan_for_the_cpu_counts_its_larger_groups():
    if jax.default_backend() != "cpu":
        pytest.skip("a plan is for the CPU only where there is no accelerator")

    def step(carry, _):
        return carry, jnp.zeros((16, 2**16), jnp.uint8)

    sizes = {"length": 4096, "minibatch_size": 16, "segment_steps": 1}
    cpu = offload.plan(step, None, **sizes)
    accelerator = offload.plan(step, None, **sizes, device_memory=cpu.device_memory)
    assert cpu.peak_bytes["host"] - accelerator.peak_bytes["host"] == 3 * (64 - 16) * 2**20


def test_the_plan_says_what_packing_would_save():
    sizes = "--env", "Breakout-MinAtar", "--num-envs", 8192, "--num-steps", 2048, "--device-memory", "8G"
    plain, packed = planned(*sizes), planned(*sizes, "--pack")
    assert (plain["packed_bytes"], packed["packed_bytes"]) == (None, 8192 * 2048 * (52 + 22))
    assert (plain["storage"], plain["with_pack"]["storage"], packed["storage"]) == ("store", "device", "device")
    assert plain["micro_batch_size"] == packed["micro_batch_size"]
    assert "--pack would make it 22x smaller, 1.2 GB, with the same result.\nThen --storage device --pack" in command(
        "plan", *sizes
    )
    assert "--pack" not in command("plan", "--env", "CartPole-v1")


def test_packing_is_planned_from_values_or_rows_or_else_assumed(caplog):
    def step(level, _):
        return level, {"obs": jnp.ones((8, 1024)) * level, "reward": jnp.zeros(8)}

    def row_bytes(level, pack):
        planned = offload.plan(step, level, length=10, pack=pack).packed_bytes
        return planned and planned // 80 - 4

    shape = jax.ShapeDtypeStruct((), "float32")
    assert [row_bytes(level, True) for level in (1.0, 200.0, 0.5)] == [128, 1024, None]
    assert [row_bytes(shape, pack) for pack in ({"obs": jnp.ones((3, 1024))}, "obs")] == [128, 128 + 3 * 132]
    assert not caplog.text
    assert row_bytes(shape, True) == 128 + 3 * 132
    assert "takes ['obs'] to be mostly 0 and 1" in caplog.text


def test_segments_on_a_large_device_have_enough_rows_for_nvcomp():
    def craftax(carry, _):
        return carry, jnp.zeros((1024, 8268))

    plans = [offload.plan(craftax, None, length=64, device_memory=memory * 10**9) for memory in (80, 4)]
    assert [one.segment_steps for one in plans] == [8, 4]


def test_the_plan_sets_the_trainers_sizes(rest, tmp_path):
    flags = "--num-steps", 256, "--total-steps", 64 * 256, "--epochs", 1
    command("ppo", *flags, "--out", tmp_path, "--store", rest.server.url, "--dataset", rest.name)
    assert rest.info()["max_steps"] == planned(*flags)["segment_steps"] < 256
    assert summary_in(tmp_path)["config"]["segment_steps"] == rest.info()["max_steps"]


def test_running_out_of_memory_ends_in_advice(monkeypatch, tmp_path):
    """The allocation that fails is real, but not the rollout's: a CPU would try to page that."""
    monkeypatch.setattr(Ppo, "init", lambda self: jnp.zeros((2**30, 2**18)).block_until_ready())
    flags = "--num-envs", 2**16, "--num-steps", 1024, "--total-steps", 2**26, "--storage", "device"
    with pytest.raises(SystemExit, match=r"ran out of memory\. The rollout is 108\.9 GB.* Try --storage store --segm"):
        command("ppo", *flags, "--out", tmp_path)

"""Each layout holds the same three episodes, written as its makers write it."""

import json
import pickle
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
import zarr

from spillway import InvalidInputError, NotFoundError, Retention, formats

LENGTHS = [4, 1, 6]
ENDS = np.cumsum(LENGTHS)
RANDOM = np.random.default_rng(0)
SEEN = [RANDOM.random((length + 1, 3), "float32") for length in LENGTHS]
OBS, FINAL_OBS = np.concatenate([one[:-1] for one in SEEN]), np.stack([one[-1] for one in SEEN])
ACTIONS, REWARDS = RANDOM.random((11, 2)), RANDOM.random(11)
IS_LAST = np.isin(np.arange(11) + 1, ENDS)


def flat_hdf5(path):
    with h5py.File(path, "w") as file:
        file.update(observations=OBS, actions=ACTIONS, rewards=REWARDS, version="1.0", gamma=0.99)
        file.update(terminals=(IS_LAST & (np.arange(11) < 5)).astype("float32"), timeouts=np.arange(11) == 10)
        file.update({"infos/qpos": OBS.astype(">f4"), "metadata/policy/weight": np.ones((11, 5))})
    return "observations", {"version", "gamma", "metadata.policy.weight"}


def with_starts(path):
    arrays = {"obs": np.asfortranarray(OBS), "actions": ACTIONS, "rewards": REWARDS, "episode_returns": np.ones(3)}
    with path.open("wb") as file:
        np.savez(file, **arrays, episode_starts=np.roll(IS_LAST, 1))
    return "obs", set()


def with_indices(path):
    arrays = {"obs": np.concatenate(SEEN), "acts": ACTIONS, "rews": REWARDS, "infos": np.full(11, {}, object)}
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays, indices=ENDS[:-1], terminal=np.array([True, False, True]))
    return "obs", {"infos"}


def a_file_an_episode(path):
    path.mkdir()
    (path / "._episode_1.npz").write_text("left by macOS")
    for number, seen, actions, rewards in zip(
        (1, 2, 10), SEEN, *(np.split(one, ENDS[:-1]) for one in (ACTIONS, REWARDS)), strict=True
    ):
        odd = {"note": np.ones(7)} if number == 2 else {}
        dones = (np.arange(len(rewards)) == 3) & (number == 1)
        np.savez(
            path / f"episode_{number}.npz",
            obs_state=seen,
            actions=actions,
            rewards=rewards,
            dones=dones,
            success=[number],
            **odd,
        )
    return "obs_state", {"note"}


def zarr_group(path, version=2, zipped=False):
    store = zarr.storage.ZipStore(path, mode="w") if zipped else zarr.storage.LocalStore(path)
    group = zarr.create_group(store, zarr_format=version)
    data = group.create_group("data")
    for name, array in {"state": OBS, "action": ACTIONS, "reward": REWARDS}.items():
        data.create_array(name, data=array)
    group.create_group("meta").create_array("episode_ends", data=ENDS)
    store.close()
    return "state", set()


LAYOUTS = [
    *(flat_hdf5, with_starts, with_indices, a_file_an_episode, zarr_group),
    lambda path: zarr_group(path, 3),
    lambda path: zarr_group(path, zipped=True),
]


def whole(source, steps):
    blocks = list(source.blocks(steps))
    return {".".join(path): np.concatenate([block[path] for block in blocks]) for path in blocks[0]}


@pytest.mark.parametrize("write", LAYOUTS)
def test_a_layout_fills_a_replay_buffer_with_its_episodes(store, name, tmp_path, write):
    obs, left_out = write(tmp_path / "data")
    source, buffer = formats.read(tmp_path / "data"), store.dataset(name, retention=Retention(rows=100))
    with buffer.writer() as writer:
        for block in source:
            writer.add(block)
    episodes = buffer.episodes()
    assert (episodes["length"].tolist(), episodes["complete"].all(), source.left_out.keys()) == (
        LENGTHS,
        True,
        left_out,
    )
    np.testing.assert_allclose(episodes["return"], np.add.reduceat(REWARDS, ENDS - LENGTHS))
    for index, seen in enumerate(SEEN):
        episode = buffer.episode(index).data
        np.testing.assert_array_equal(episode[obs], seen[:-1], strict=True)
        if write in (with_indices, a_file_an_episode):
            np.testing.assert_array_equal(episode[f"final_{obs}"][-1], seen[-1])
    for steps in (1, 3):
        np.testing.assert_equal(whole(source, steps), whole(source, 99))
    np.testing.assert_array_equal(next(source.blocks(3, first_step=5))[obs,][:, 0], OBS[5:8])


def test_arrays_by_episode_are_kept(tmp_path):
    with_indices(tmp_path / "a")
    a_file_an_episode(tmp_path / "b")
    assert np.flatnonzero(whole(formats.read(tmp_path / "a"), 4)["terminal"]).tolist() == [3, 10]
    assert whole(formats.read(tmp_path / "b"), 4)["success"].ravel().tolist() == np.repeat([1, 2, 10], LENGTHS).tolist()


@pytest.mark.parametrize("by_episode", [False, True])
def test_the_axis_with_one_more_observation_is_time(tmp_path, by_episode):
    arrays = {"obs": RANDOM.random((6, 4, 3)), "actions": RANDOM.random((5, 4)), "rewards": RANDOM.random((5, 4))}
    np.savez(tmp_path / "a.npz", **{key: one.swapaxes(0, 1) if by_episode else one for key, one in arrays.items()})
    read = whole(formats.read(tmp_path / "a.npz"), 3)
    if by_episode:
        read = {key: one.reshape(4, 5, *one.shape[2:]).swapaxes(0, 1) for key, one in read.items()}
    np.testing.assert_array_equal(np.concatenate([read["obs"], read["final_obs"][-1:]]), arrays["obs"])
    assert read["episode_end"].tolist() == [[step == 4] * 4 for step in range(5)]


@pytest.mark.parametrize(
    ("arrays", "complaint"),
    [
        ({"obs": np.ones((13, 3))}, "ambiguous: array 'obs' has 13 entries, for 11 steps in 3 episodes"),
        ({"episode_lengths": [5, 6]}, "ambiguous: 'episode_ends' and 'episode_lengths' disagree"),
        ({"episode_ends": [4, 5, 10]}, "'episode_ends' does not cut the 11 steps"),
        ({"obs": np.ones((5, 4, 3)), "actions": np.ones((5, 4))}, "by step and env, by episode and step"),
        ({"obs": np.ones((2, 5, 3)), "actions": np.ones((2, 4, 1)), "lengths": [4, 2]}, "episodes are padded"),
    ],
)
def test_a_doubtful_layout_is_refused_with_the_reason(tmp_path, arrays, complaint):
    np.savez(tmp_path / "a.npz", **{"obs": OBS, "actions": ACTIONS, "episode_ends": ENDS} | arrays)
    with pytest.raises(InvalidInputError, match=rf"a\.npz: .*{complaint}"):
        formats.read(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("file", "given", "named"),
    [
        ("buffer.pkl", "buffer.pkl", "a pickle"),
        ("obs.npy", "obs.npy", "a single NumPy array"),
        ("set/meta/info.json", "set", "LeRobot"),
        ("set/1.0.0/train.tfrecord-00000", "set", "RLDS"),
        ("set/readme", "set", "no format that Spillway knows"),
        ("cut.hdf5", "cut.hdf5", r"cannot read .*cut\.hdf5"),
        ("cut.npz", "cut.npz", r"cannot read .*cut\.npz"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, file, given, named):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("{}")
    with pytest.raises(InvalidInputError, match=named):
        formats.read(tmp_path / given)


def test_other_kinds_of_hdf5_and_zarr_and_nothing_at_all_are_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data/demo_0/actions"] = ACTIONS
    zarr.create_group(tmp_path / "b")
    with zipfile.ZipFile(tmp_path / "c.zip", "w") as archive:
        archive.writestr("policy.pth", "")
    for given, named in {"a.h5": "robomimic", "b": "Zarr, but it has no episode_ends", "c.zip": "a pickle"}.items():
        with pytest.raises(InvalidInputError, match=named):
            formats.read(tmp_path / given)
    with pytest.raises(NotFoundError):
        formats.read(tmp_path / "d")


def test_a_zarr_codec_never_unpickles(tmp_path, monkeypatch):
    zarr_group(tmp_path / "a")
    document = tmp_path / "a" / "data" / "reward" / ".zarray"
    document.write_text(json.dumps(json.loads(document.read_text()) | {"compressor": {"id": "pickle"}}))
    monkeypatch.delattr(pickle, "loads")
    with pytest.raises(InvalidInputError, match="'pickle'"):
        formats.read(tmp_path / "a")


def test_a_large_file_is_never_whole_in_memory(tmp_path):
    dones = np.arange(4000) % 100 == 99
    np.savez_compressed(tmp_path / "a.npz", obs=np.zeros((4040, 25_000), "uint8"), actions=np.zeros(4000), dones=dones)
    tracemalloc.start()
    steps = sum(len(block["obs",]) for block in formats.read(tmp_path / "a.npz").blocks(64))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (steps, peak < 25_000_000) == (4000, True)


@pytest.mark.slow
def test_a_vault_that_flashbax_made_goes_in_whole(tmp_path):
    import flashbax
    from flashbax.vault import Vault

    steps = {"obs": {"image": RANDOM.integers(0, 255, (2, 9, 4, 4), "uint8")}, "reward": RANDOM.random((2, 9), "f4")}
    steps["done"] = RANDOM.random((2, 9)) < 0.3
    buffer = flashbax.make_trajectory_buffer(2, 1, 1, 1, 1, max_length_time_axis=32)
    example = {"obs": {"image": steps["obs"]["image"][0, 0]}, "reward": np.float32(0), "done": np.bool_(False)}
    state = buffer.init(example)
    Vault("demo", state.experience, str(tmp_path), "first").write(buffer.add(state, steps))
    for path in (tmp_path / "demo", tmp_path / "demo" / "first"):
        read = {key: one.swapaxes(0, 1) for key, one in whole(formats.read(path), 4).items()}
        np.testing.assert_equal(
            read, {"obs.image": steps["obs"]["image"], "reward": steps["reward"], "done": steps["done"]}
        )

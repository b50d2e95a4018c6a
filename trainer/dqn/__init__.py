"""Double DQN on a replay buffer in the store."""
